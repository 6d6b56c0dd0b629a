// A boat must reach the harbour at 0, against a current and a gusty wind.
// Each pointer already points at this environment's own part of the array of that name.

__device__ void reset(wb::Random& random, float* position, float* speed) {
    *position = random.uniform(-1.0f, 1.0f);
    *speed = 0.0f;
}

// The actions are: row left, drift, row right.
__device__ void step(wb::Random& random, const int* actions, float* position, float* speed,
                     float* reward, bool* terminated) {
    const float push = OAR * (*actions - 1) + CURRENT + WIND * random.normal();
    *speed = 0.9f * *speed + push;
    *position = wb::clamp(*position + *speed, -2.0f, 2.0f);
    *terminated = fabsf(*position) < 0.05f && fabsf(*speed) < 0.03f;
    *reward = *terminated ? 10.0f : -0.1f;
}

__device__ void observe(const float* position, const float* speed, float* obs) {
    obs[0] = *position;
    obs[1] = *speed;
}
