// Points that drift in a wind which all environments share.
__device__ void reset(wb::Random& random, float* place) {
    place[0] = random.normal();
    place[1] = random.normal();
}

__device__ void step(wb::Random& random, const float* actions, const float* wind, float* place,
                     bool* odd, double* total, float* reward) {
    for (int k = 0; k < 2; ++k) place[k] += wind[k] * *actions + random.uniform();
    *odd = !*odd;
    *total += *reward = *odd ? place[0] : place[1];
}

__device__ void observe(const float* place, float* obs) {
    obs[0] = place[0];
    obs[1] = place[1];
}
