// Tag on the square [0, SIZE]^2. Roles are spread over the agents: `tagger_ids` and `runner_ids`
// list them in rising order, and `slot` is an agent's place in its list.
// `seen_active` is `active` before this step's catches, which observations do not yet show.
// `trail` keeps where the last step led, since a finished environment is reset at once.
constexpr int AGENTS = TAGGERS + RUNNERS, OTHERS = NEIGHBOURS ? NEIGHBOURS : AGENTS - 1;
constexpr int WIDTH = 7 * OTHERS + 1;
constexpr float TURN = 6.28318531f;

WB_INLINE void reset(int agent, const float* start, float* x, float* y, float* heading,
                     float* speed, float* acceleration, float* active, float* seen_active) {
    x[agent] = start[agent], y[agent] = start[AGENTS + agent];
    heading[agent] = start[2 * AGENTS + agent];
    speed[agent] = acceleration[agent] = 0.f;
    active[agent] = seen_active[agent] = 1.f;
}

WB_INLINE void step_move(int agent, const float* is_tagger, const int* slot, const float* pushes,
                         const float* turns, const int* tagger_actions, const int* runner_actions,
                         float* x, float* y, float* heading, float* speed, float* acceleration,
                         const float* active, float* seen_active, float* earned) {
    const bool tags = is_tagger[agent] != 0.f;
    const int* action = (tags ? tagger_actions : runner_actions) + 2 * slot[agent];
    const float z = seen_active[agent] = active[agent];
    const float top = TOP_SPEED * (tags ? TAGGER_SKILL : RUNNER_SKILL);

    float angle = heading[agent] + turns[action[1]];
    angle += float(angle < 0.f) * TURN;
    angle -= float(angle >= TURN) * TURN;
    heading[agent] = angle *= z;
    const float push = acceleration[agent] + pushes[action[0]];
    const float v = speed[agent] = z * wb::clamp(speed[agent] + push, 0.f, top);
    acceleration[agent] = (v == 0.f) | (v == top) ? 0.f : push;

    const wb::SineCosine direction = wb::sincos(angle);
    const float to_x = x[agent] + v * direction.cosine, to_y = y[agent] + v * direction.sine;
    x[agent] = wb::clamp(to_x, 0.f, SIZE), y[agent] = wb::clamp(to_y, 0.f, SIZE);
    const bool at_edge = (x[agent] != to_x) | (y[agent] != to_y);
    earned[agent] =
        z * ((tags ? TAGGER_STEP_REWARD : RUNNER_STEP_REWARD) + float(at_edge) * EDGE_REWARD);
}

// `catcher` is the place among the taggers of the one that catches this runner, or -1.
WB_INLINE void step_chase(int runner, const int* runner_ids, const int* tagger_ids, const float* x,
                          const float* y, const float* active, int* catcher) {
    const int me = runner_ids[runner];
    float least = wb::infinity();
    int nearest = -1;
    for (int i = 0; i < TAGGERS; ++i) {
        const float dx = x[tagger_ids[i]] - x[me], dy = y[tagger_ids[i]] - y[me];
        const float square = dx * dx + dy * dy;
        nearest = square < least ? i : nearest;
        least = square < least ? square : least;
    }
    catcher[runner] = (active[me] != 0.f) & (wb::sqrt(least) < REACH * SIZE) ? nearest : -1;
}

// One call for the environment, so that simultaneous catches are all paid, in a fixed order.
WB_INLINE void step_settle(int time, const int* runner_ids, const int* tagger_ids,
                           const int* catcher, const float* earned, float* active,
                           float* tagger_reward, float* runner_reward, bool* terminated) {
    const bool last = time >= EPISODE_STEPS;
    bool any_left = false;
    for (int i = 0; i < TAGGERS; ++i) tagger_reward[i] = earned[tagger_ids[i]];
    for (int i = 0; i < RUNNERS; ++i) {
        const int me = runner_ids[i];
        runner_reward[i] = earned[me];
        if (catcher[i] >= 0) {
            runner_reward[i] -= TAG_PENALTY;
            tagger_reward[catcher[i]] += TAG_REWARD;
            if (REMOVE_CAUGHT) active[me] = 0.f;
        }
        runner_reward[i] += last ? active[me] : 0.f;
        any_left |= active[me] != 0.f;
    }
    *terminated = last | !any_left;
}

WB_INLINE void step_mark(int agent, const float* x, const float* y, const float* active,
                         float* trail) {
    trail[agent] = x[agent], trail[AGENTS + agent] = y[agent];
    trail[2 * AGENTS + agent] = active[agent];
}

WB_INLINE void observe(int agent, int time, const float* is_tagger, const int* slot, const float* x,
                       const float* y, const float* heading, const float* speed,
                       const float* acceleration, const float* seen_active, float* tagger_obs,
                       float* runner_obs) {
    constexpr float per_length = 1.f / (SIZE * 1.41421356f), per_speed = 1.f / TOP_SPEED;
    float* obs = (is_tagger[agent] != 0.f ? tagger_obs : runner_obs) + wb::Index(slot[agent]) * WIDTH;
    const float awake = seen_active[agent];
    // With `sees` 0 the five differences are 0; with `knows` 0 the type and the flag are.
    const auto describe = [&](int k, int other, float sees, float knows) {
        obs[k] = (x[other] - x[agent]) * (sees * per_length);
        obs[OTHERS + k] = (y[other] - y[agent]) * (sees * per_length);
        obs[2 * OTHERS + k] = (speed[other] - speed[agent]) * (sees * per_speed);
        obs[3 * OTHERS + k] = (acceleration[other] - acceleration[agent]) * (sees * per_speed);
        obs[4 * OTHERS + k] = (heading[other] - heading[agent]) * (sees * (1.f / TURN));
        obs[5 * OTHERS + k] = is_tagger[other] * knows;
        obs[6 * OTHERS + k] = seen_active[other] * knows;
    };
    if (!NEIGHBOURS) {
        for (int k = 0; k < OTHERS; ++k) describe(k, k + (k >= agent), awake, 1.f);
    } else if (awake == 0.f) {
        for (int k = 0; k < 7 * OTHERS; ++k) obs[k] = 0.f;
    } else {
        int near[NEIGHBOURS ? NEIGHBOURS : 1];
        const float my_x = x[agent], my_y = y[agent];
        const auto square = [&](int j) {
            const float dx = x[j] - my_x, dy = y[j] - my_y;
            return (j == agent) | (seen_active[j] == 0.f) ? wb::infinity() : dx * dx + dy * dy;
        };
        wb::nearest_few<AGENTS, NEIGHBOURS ? NEIGHBOURS : 1>(square, near);
        WB_UNROLL
        for (int k = 0; k < NEIGHBOURS; ++k)
            describe(k, near[k] < 0 ? agent : near[k], 1.f, near[k] >= 0);
    }
    obs[7 * OTHERS] = awake * (float(time) / EPISODE_STEPS);
}
