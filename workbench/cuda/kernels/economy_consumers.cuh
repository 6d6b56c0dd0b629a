// A CPU's way through all the consumers of one economy. It gives exactly the results of economy.cu's
// functions for one consumer.
//
// Those are long chains of dependent instructions, of which a CPU overlaps few. Here each loop is
// short, and the sums over firms, whose order is fixed, are taken for eight consumers at once.
#pragma once

// Sets sums[i] to the sum of term(j, rows[i * stride + j]) over the firms j, in order.
template <class T, class Term>
WB_INLINE void sum_over_firms(const T* rows, int stride, Term term, float* sums) {
    typedef T Column __attribute__((vector_size(32)));
    for (int group = 0; group < CONSUMERS; group += 8) {
        const int first = min(group, CONSUMERS - 8);  // the last group may overlap
        wb::f32x8 sum = {};
        WB_UNROLL
        for (int next = 0; next < FIRMS; next += 4) {
            const int at = min(next, FIRMS - 4);  // and so may the last four firms
            Column columns[4];
            wb::transpose_8x4<1>([&](int r) { return rows + (first + r) * stride + at; }, columns);
            WB_UNROLL
            for (int j = next; j < at + 4; ++j)
                sum += term(j, __builtin_convertvector(columns[j - at], wb::f32x8));
        }
        __builtin_memcpy(sums + first, &sum, sizeof sum);
    }
}

WB_INLINE void all_afford(const int* actions, const float* prices, const float* budgets,
                          float* demand) {
    float shares[CONSUMERS];
    sum_over_firms(actions, HEADS, [&](int j, wb::f32x8 goods) { return prices[j] * goods; }, shares);
    for (int i = 0; i < CONSUMERS; ++i) shares[i] = affordable_share(shares[i], budgets[i]);
    WB_VECTOR for (int i = 0; i < CONSUMERS; ++i) order(i, shares[i], actions, demand);
}

// The powers take longest and need no memory, so they also fetch the observations' for writing.
WB_INLINE void all_enjoy(const float* consumption, float* joys, const float* obs) {
    using wb::Floats;
    constexpr int COUNT = CONSUMERS * FIRMS, STEP = Floats::COUNT, BATCH = COUNT < 128 ? STEP : 128;
    constexpr int LINES = BATCH / 4, MOST_FETCHED = 65536;  // so many floats fit a core's own cache
    const float* const end = obs + min(CONSUMERS * CONSUMER_WIDTH, MOST_FETCHED);
    const auto fetch = [&] {
        if (obs >= end) return;
        WB_UNROLL for (int n = 0; n < LINES; ++n, obs += wb::CACHE_LINE) __builtin_prefetch(obs, 1);
    };
    for (int next = 0; next < COUNT; next += BATCH) {
        const int first = min(next, COUNT - BATCH);  // the last batch may overlap
        alignas(64) float one[BATCH], other[BATCH];
        float* const joy = joys + first;
        fetch();
        WB_VECTOR for (int k = 0; k < BATCH; ++k) {
            const wb::LogParts parts = wb::log_parts(1.f + consumption[first + k]);
            one[k] = parts.ratio, other[k] = parts.exponent;
        }
        fetch();
        WB_VECTOR for (int k = 0; k < BATCH; k += STEP)
            wb::log_of_parts(Floats::load(one + k), Floats::load(other + k)).store(joy + k);
        if (REST == 0.f) continue;
        fetch();
        WB_VECTOR for (int k = 0; k < BATCH; ++k) {
            const wb::ExpParts parts = wb::exp_parts(REST * joy[k]);
            one[k] = parts.remainder, other[k] = parts.power;
        }
        fetch();
        WB_VECTOR for (int k = 0; k < BATCH; k += STEP)
            joy_of_power(wb::exp_of_parts(Floats::load(one + k), Floats::load(other + k)))
                .store(joy + k);
    }
}

// step_consume, step_enjoy and step_reward.
WB_INLINE void all_consume(int time, const int* actions, const float* demand, const float* rations,
                           const float* prices, const float* wages, const float* taxes,
                           float transfer, const float* aversions, const float* dials,
                           float* consumption, float* budgets, float* debts, float* joys,
                           float* rewards, const float* obs) {
    float hours[CONSUMERS], pay[CONSUMERS], sums[CONSUMERS];
    WB_VECTOR for (int i = 0; i < CONSUMERS; ++i) {
        for (int j = 0; j < FIRMS; ++j) consumption[i * FIRMS + j] = demand[i * FIRMS + j] * rations[j];
        hours[i] = hours_of(i, actions), pay[i] = wages[employer_of(i, actions)] * hours[i];
    }
    sum_over_firms(consumption, FIRMS, [&](int j, wb::f32x8 goods) { return prices[j] * goods; }, sums);
    WB_EACH_ITEM(i, CONSUMERS) settle(time, sums[i], pay[i], taxes[0], transfer, budgets[i], debts[i]);
    all_enjoy(consumption, joys, obs);
    sum_over_firms(joys, FIRMS, [](int, wb::f32x8 joy) { return joy; }, sums);
    WB_EACH_ITEM(i, CONSUMERS)
        rewards[i] = welfare_of(sums[i], hours[i], aversions[i], debts[i], dials);
}
