// Five agents, each of which should step from its own place to the origin.
__device__ void reset(int agent, wb::Random& random, float* at) {
    at[agent] = random.uniform(-1.f, 1.f);
}

__device__ void step(int agent, const float* actions, float* at, float* reward) {
    at[agent] += actions[agent];
    reward[agent] = -wb::abs(at[agent]);
}

__device__ void observe(int agent, const float* at, float* obs) { obs[agent] = at[agent]; }
