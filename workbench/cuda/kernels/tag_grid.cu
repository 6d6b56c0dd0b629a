// Tag on a grid with coordinates from 0 to SIZE. Agents 0 to TAGGERS - 1 tag; the last one runs.
// `trail` keeps where the last step led, since a finished environment is reset at once.
constexpr int AGENTS = TAGGERS + 1, WIDTH = FULL_VIEW ? 4 * AGENTS + 1 : 6;

WB_INLINE void reset(int agent, int* x, int* y) {
    x[agent] = y[agent] = agent < TAGGERS ? SIZE / 2 : 0;
}

// Returns the penalty.
WB_INLINE float move(int action, int& x, int& y, int& trail_x, int& trail_y) {
    const int to_x = x + (action == 1) - (action == 2), to_y = y + (action == 3) - (action == 4);
    trail_x = x = min(max(to_x, 0), SIZE), trail_y = y = min(max(to_y, 0), SIZE);
    return float((x != to_x) | (y != to_y)) * -WALL_PENALTY;
}

WB_INLINE void step_tagger(int tagger, const int* tagger_actions, int* x, int* y, int* trail,
                           float* tagger_reward) {
    const int i = tagger;
    tagger_reward[i] = move(tagger_actions[i], x[i], y[i], trail[i], trail[AGENTS + i]);
}

WB_INLINE void step_runner(const int* runner_actions, int* x, int* y, int* trail,
                           float* runner_reward) {
    constexpr int i = TAGGERS;
    *runner_reward = move(*runner_actions, x[i], y[i], trail[i], trail[AGENTS + i]);
}

WB_INLINE void step_catch(int time, const int* x, const int* y, float* tagger_reward,
                          float* runner_reward, bool* terminated) {
    int caught = 0;
    WB_VECTOR for (int i = 0; i < TAGGERS; ++i) caught |= (x[i] == x[TAGGERS]) & (y[i] == y[TAGGERS]);
    const float earned = caught ? TAG_REWARD : -STEP_COST;
    WB_VECTOR for (int i = 0; i < TAGGERS; ++i) tagger_reward[i] += earned;
    *runner_reward += caught ? -TAG_PENALTY : STEP_COST;
    *terminated = caught | (time >= EPISODE_STEPS);
}

WB_INLINE int nearest_tagger(const int* x, const int* y) {
    int nearest = 0, least = 0x7FFFFFFF;
    for (int i = 0; i < TAGGERS; ++i) {
        const int dx = x[i] - x[TAGGERS], dy = y[i] - y[TAGGERS], square = dx * dx + dy * dy;
        if (square < least) least = square, nearest = i;
    }
    return nearest;
}

WB_INLINE void observe(int agent, int time, const int* x, const int* y, float* tagger_obs,
                       float* runner_obs) {
    constexpr float per_cell = 1.f / SIZE;
    float* obs = agent < TAGGERS ? tagger_obs + wb::Index(agent) * WIDTH : runner_obs;
    if (FULL_VIEW) {
        for (int i = 0; i < AGENTS; ++i) obs[i] = x[i] * per_cell;
        for (int i = 0; i < AGENTS; ++i) obs[AGENTS + i] = y[i] * per_cell;
        for (int i = 0; i < AGENTS; ++i) obs[2 * AGENTS + i] = i == TAGGERS;
        for (int i = 0; i < AGENTS; ++i) obs[3 * AGENTS + i] = i == agent;
    } else {
        const int opponent = agent < TAGGERS ? TAGGERS : nearest_tagger(x, y);
        obs[0] = x[agent] * per_cell, obs[1] = y[agent] * per_cell;
        obs[2] = x[opponent] * per_cell, obs[3] = y[opponent] * per_cell;
        obs[4] = agent == TAGGERS;
    }
    obs[WIDTH - 1] = float(time) / EPISODE_STEPS;
}
