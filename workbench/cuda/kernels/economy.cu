// A real-business-cycle economy of consumers, firms and a government. See docs/built-in.md.
// A consumer's actions are FIRMS orders, then hours, then an employer. `taxes` holds the income
// tax and the corporate tax; `dials` holds work aversion's scale and both no-Ponzi multipliers.
// What `reset` leaves alone describes the last step, and outlives the episode for the logs.
constexpr int HEADS = FIRMS + 2, PUBLIC = FIRMS * (3 + DIGITS) + 3;
constexpr int CONSUMER_WIDTH = PUBLIC + DIGITS + 1, FIRM_WIDTH = PUBLIC + DIGITS + 2 + FIRMS;
constexpr float HOURS = 260.f, PRICE = 500.f, WAGE = 11.f, TAX = 0.2f, CUSHION = 0.01f;

// A NaN stays one.
WB_INLINE float positive(float x) { return x < 0.f ? 0.f : x; }
WB_INLINE float with_interest(float budget) { return budget + INTEREST * positive(budget); }

WB_INLINE float affordable_share(float bill, float budget) {
    const float means = positive(budget);
    return bill > means ? means / bill : 1.f;
}

WB_INLINE void order(int consumer, float share, const int* actions, float* demand) {
    for (int j = 0; j < FIRMS; ++j)
        demand[consumer * FIRMS + j] = float(actions[consumer * HEADS + j]) * share;
}

WB_INLINE float hours_of(int consumer, const int* actions) {
    return HOURS * float(actions[consumer * HEADS + FIRMS]);
}

WB_INLINE int employer_of(int consumer, const int* actions) {
    return actions[consumer * HEADS + FIRMS + 1];
}

WB_INLINE void settle(int time, float spent, float pay, float income_tax, float transfer,
                      float& budget, float& debt) {
    // Rounding can take a large budget further below 0 than the cushion lifts it.
    const float left = budget < 0.f ? budget - spent : positive(budget - spent);
    budget = with_interest(left + CUSHION + (1.f - income_tax) * pay + transfer);
    debt = time >= EPISODE_STEPS ? positive(-budget) : 0.f;
}

// The joy of c goods is ((1 + c)^REST - 1) / REST, or ln(1 + c) if REST is 0.
constexpr float REST = 1.f - CURVATURE, PER_REST = 1.f / (REST == 0.f ? 1.f : REST);
template <class F> WB_INLINE F joy_of_power(const F& power) { return (power - 1.f) * PER_REST; }

WB_INLINE float welfare_of(float utility, float hours, float aversion, float debt,
                           const float* dials) {
    return utility - dials[0] * aversion * hours / 2.f - dials[1] * debt;
}

// With AT_ONCE, the two functions `step_all_*` do the work of those for one consumer. Without it they
// are empty, and cost a GPU no launch, since each follows another that runs once for an economy.
#if defined(__AVX2__) && !defined(__CUDACC_RTC__)
constexpr bool AT_ONCE = CONSUMERS >= 8 && CONSUMERS <= 4096 && FIRMS >= 4 && FIRMS <= 64;
#include "economy_consumers.cuh"
#else
constexpr bool AT_ONCE = false;
template <class... Any> WB_INLINE void all_afford(Any...) {}
template <class... Any> WB_INLINE void all_consume(Any...) {}
#endif

WB_INLINE void reset_consumer(int consumer, float* budgets) { budgets[consumer] = START_BUDGET; }

WB_INLINE void reset_firm(int firm, float* prices, float* wages, float* stocks, float* shortages,
                          float* firm_budgets, float* capital, float* taxes) {
    prices[firm] = START_PRICE, wages[firm] = START_WAGE;
    stocks[firm] = START_STOCK, shortages[firm] = 0.f;
    firm_budgets[firm] = 22000.f * CONSUMERS;
    capital[firm] = firm < FIRMS / 2 ? 5000.f : 10000.f;
    if (firm == 0) taxes[0] = taxes[1] = 0.f;
}

WB_INLINE void step_all_afford(const int* consumer_actions, const float* prices,
                               const float* budgets, float* demand) {
    if (AT_ONCE) all_afford(consumer_actions, prices, budgets, demand);
}

WB_INLINE void step_afford(int consumer, const int* consumer_actions, const float* prices,
                           const float* budgets, float* demand) {
    if (AT_ONCE) return;
    float bill = 0.f;
    for (int j = 0; j < FIRMS; ++j) bill += prices[j] * float(consumer_actions[consumer * HEADS + j]);
    order(consumer, affordable_share(bill, budgets[consumer]), consumer_actions, demand);
}

// In double, so that a sum is as exact for a million consumers as for ten.
WB_INLINE void step_total(const int* consumer_actions, const float* demand, double* demanded,
                          float* labour) {
    double sums[FIRMS] = {};
    for (int j = 0; j < FIRMS; ++j) labour[j] = 0.f;
    for (int i = 0; i < CONSUMERS; ++i) {
        const int* work = consumer_actions + i * HEADS + FIRMS;
        for (int j = 0; j < FIRMS; ++j) sums[j] += demand[i * FIRMS + j];
        labour[work[1]] += float(work[0]);  // whole numbers, so exact
    }
    for (int j = 0; j < FIRMS; ++j) demanded[j] = sums[j], labour[j] *= HOURS;
}

WB_INLINE void step_trade(int firm, int time, const double* demanded, const float* labour,
                          const float* prices, const float* wages, const float* taxes,
                          const float* exponents, const float* dials, float* stocks,
                          float* shortages, float* firm_budgets, float* capital, float* rations,
                          float* exports, float* firm_taxes, float* firm_debts,
                          float* firm_reward) {
    const float wanted = float(demanded[firm]), stock = stocks[firm], price = prices[firm];
    const float hours = labour[firm];
    const bool short_of = wanted > 0.f && wanted > stock;
    const float sold = short_of ? stock : wanted;
    rations[firm] = short_of ? stock / wanted : 1.f;
    shortages[firm] = short_of;

    const float spare = positive(stock - sold);
    const float exported = EXPORT_MARKET && price >= 500.f ? (spare > 100.f ? 100.f : spare) : 0.f;
    exports[firm] = exported;
    const float revenue = price * (sold + exported), margin = revenue - wages[firm] * hours;
    const float investment = positive(INVESTMENT_SHARE * margin);
    const float tax = firm_taxes[firm] = taxes[1] * positive(margin - investment);
    const float profit = margin - investment - tax, budget = firm_budgets[firm] + profit;

    const float alpha = exponents[firm];
    const float power = wb::exp((1.f - alpha) * wb::log(capital[firm]) + alpha * wb::log(hours));
    stocks[firm] = positive(spare - exported) + (hours < LABOUR_FLOOR ? 0.f : 0.01f * power);
    capital[firm] += investment;
    firm_budgets[firm] = with_interest(budget);

    firm_debts[firm] = time >= EPISODE_STEPS ? positive(-firm_budgets[firm]) / 100.f : 0.f;
    const float bonus = budget > 0.f ? REVENUE_BONUS * revenue : 0.f;
    firm_reward[firm] = profit + bonus - dials[2] * firm_debts[firm];
}

WB_INLINE void step_collect(const float* taxes, const float* wages, const float* labour,
                            const float* firm_taxes, float* transfer) {
    double raised = 0;
    for (int j = 0; j < FIRMS; ++j) raised += taxes[0] * (wages[j] * labour[j]) + firm_taxes[j];
    *transfer = float(raised / CONSUMERS);
}

WB_INLINE void step_all_consume(int time, const int* consumer_actions, const float* demand,
                                const float* rations, const float* prices, const float* wages,
                                const float* taxes, const float* transfer, const float* aversions,
                                const float* dials, float* consumption, float* budgets, float* debts,
                                float* joys, float* consumer_reward, const float* consumer_obs) {
    if (AT_ONCE)
        all_consume(time, consumer_actions, demand, rations, prices, wages, taxes, *transfer,
                    aversions, dials, consumption, budgets, debts, joys, consumer_reward, consumer_obs);
}

WB_INLINE void step_consume(int consumer, int time, const int* consumer_actions,
                            const float* demand, const float* rations, const float* prices,
                            const float* wages, const float* taxes, const float* transfer,
                            float* consumption, float* budgets, float* debts) {
    if (AT_ONCE) return;
    float spent = 0.f;
    for (int j = 0; j < FIRMS; ++j) {
        const int at = consumer * FIRMS + j;
        spent += prices[j] * (consumption[at] = demand[at] * rations[j]);
    }
    const float wage = wages[employer_of(consumer, consumer_actions)];
    const float pay = wage * hours_of(consumer, consumer_actions);
    settle(time, spent, pay, taxes[0], *transfer, budgets[consumer], debts[consumer]);
}

WB_INLINE void step_enjoy(int joys_index, const float* consumption, float* joys) {
    if (AT_ONCE) return;
    const float logarithm = wb::log(1.f + consumption[joys_index]);
    joys[joys_index] = REST == 0.f ? logarithm : joy_of_power(wb::exp(REST * logarithm));
}

WB_INLINE void step_reward(int consumer, const int* consumer_actions, const float* joys,
                           const float* aversions, const float* dials, const float* debts,
                           float* consumer_reward) {
    if (AT_ONCE) return;
    float utility = 0.f;
    for (int j = 0; j < FIRMS; ++j) utility += joys[consumer * FIRMS + j];
    const float hours = hours_of(consumer, consumer_actions);
    consumer_reward[consumer] = welfare_of(utility, hours, aversions[consumer], debts[consumer], dials);
}

WB_INLINE void step_govern(int time, const int* firm_actions, const int* government_actions,
                           const float* consumer_reward, const float* firm_reward, float* prices,
                           float* wages, float* taxes, float* government_reward, bool* terminated) {
    double welfare = 0;
    for (int i = 0; i < CONSUMERS; ++i) welfare += consumer_reward[i];
    for (int j = 0; j < FIRMS; ++j) {
        welfare += FIRM_WEIGHT * firm_reward[j];
        prices[j] = PRICE * float(firm_actions[j] / 5), wages[j] = WAGE * float(firm_actions[j] % 5);
    }
    taxes[0] = TAX * float(*government_actions / 6), taxes[1] = TAX * float(*government_actions % 6);
    *government_reward = float(welfare);
    *terminated = time >= EPISODE_STEPS;
}

// sign(x) (|x| mod 10^k) / 10^k for k = 1 to DIGITS, so that debt does not resemble wealth.
WB_INLINE void digits(float x, const double* powers, float* out) {
    for (int k = 0; k < DIGITS; ++k) {
        const double scaled = double(x) / powers[k];
        out[k] = float(scaled - wb::truncate(scaled));
    }
}

// The government sees the public block alone, so the others copy it from there.
WB_INLINE void observe_public(int firm, int time, const float* prices, const float* wages,
                              const float* stocks, const float* shortages, const float* taxes,
                              const double* powers, float* government_obs) {
    float* obs = government_obs;
    obs[firm] = prices[firm] / 2500.f, obs[FIRMS + firm] = wages[firm] / 44.f;
    digits(stocks[firm], powers, obs + 2 * FIRMS + firm * DIGITS);
    obs[FIRMS * (2 + DIGITS) + firm] = shortages[firm];
    if (firm != 0) return;
    obs[PUBLIC - 3] = taxes[0], obs[PUBLIC - 2] = taxes[1];
    obs[PUBLIC - 1] = float(time) / EPISODE_STEPS;
}

WB_INLINE void observe_consumer(int consumer, const float* government_obs, const float* budgets,
                                const float* aversions, const float* dials, const double* powers,
                                float* consumer_obs) {
    float* obs = consumer_obs + wb::Index(consumer) * CONSUMER_WIDTH;
    wb::copy<PUBLIC>(government_obs, obs);
    digits(budgets[consumer], powers, obs + PUBLIC);
    obs[PUBLIC + DIGITS] = dials[0] * aversions[consumer] * 100.f;
}

WB_INLINE void observe_firm(int firm, const float* government_obs, const float* firm_budgets,
                            const float* capital, const float* exponents, const double* powers,
                            float* firm_obs) {
    float* obs = firm_obs + firm * FIRM_WIDTH;
    wb::copy<PUBLIC>(government_obs, obs);
    digits(firm_budgets[firm], powers, obs + PUBLIC);
    obs += PUBLIC + DIGITS;
    obs[0] = capital[firm] / 10000.f, obs[1] = exponents[firm];
    for (int j = 0; j < FIRMS; ++j) obs[2 + j] = j == firm;
}
