// bsuite's Catch: a ball falls down one of 5 columns, and a paddle on row 9 moves to meet it.
// `state` is [3, num_envs]: the ball's row and column, the paddle's column.
// ACTION is an integer type.
#include "portable.cuh"

namespace catching {
constexpr int ROWS = 10, COLUMNS = 5, CELLS = ROWS * COLUMNS, ACTIONS = 3;

// From 0 to count - 1.
WB_INLINE int below(wb::u32 word, int count) { return int(wb::product(word, count) >> 32); }

// A catch leaves a single 1.
WB_INLINE void draw(float* board, int row, int ball, int paddle) {
    WB_UNROLL
    for (int k = 0; k < CELLS; ++k) board[k] = 0.f;
    board[row * COLUMNS + ball] = 1.f;
    board[CELLS - COLUMNS + paddle] = 1.f;
}

// `state` is a live view for the user, and must never lead to a write outside the board.
WB_INLINE int within(int x, int last) { return x < 0 ? 0 : x > last ? last : x; }
}  // namespace catching

WB_INLINE void catch_reset(wb::Index i, wb::Draws<4> draws, wb::Index num_envs, int* state,
                           float* obs) {
    using namespace catching;
    const int ball = below(draws.word[0], COLUMNS);
    state[i] = 0;
    state[num_envs + i] = ball;
    state[2 * num_envs + i] = COLUMNS / 2;
    draw(obs + CELLS * i, 0, ball, COLUMNS / 2);
}

// The evidence is the action itself, clamped to an int.
WB_INLINE wb::Fault catch_check(wb::Index i, const ACTION* actions) {
    const ACTION action = actions[i], most = 0x7FFFFFFF;
    const int clamped = int(action > most ? most : action < -most ? -most : action);
    return wb::u32(clamped) < wb::u32(catching::ACTIONS) ? 0 : clamped;
}

// With probability `noise` the action is swapped for a uniform one. An environment whose ball lands
// starts its next episode at once; `final_obs` is always the board that the action led to.
WB_INLINE void catch_step(wb::Index i, const ACTION* actions, wb::Draws<4> draws,
                          wb::Index num_envs, int* state, float noise, float* obs, float* final_obs,
                          float* reward, wb::u8* terminated, wb::u8* truncated, wb::u8* ended) {
    using namespace catching;
    const int asked = actions[i] == 1 ? 1 : actions[i] == 2 ? 2 : 0;
    const int action = wb::open_unit(draws.word[1]) < noise ? below(draws.word[2], ACTIONS) : asked;
    const int row = within(state[i], ROWS - 2) + 1, ball = within(state[num_envs + i], COLUMNS - 1);
    const int from = within(state[2 * num_envs + i], COLUMNS - 1);
    const int paddle = within(from + action - 1, COLUMNS - 1);
    const int over = row == ROWS - 1;
    draw(final_obs + CELLS * i, row, ball, paddle);

    const int next_row = over ? 0 : row, next_paddle = over ? COLUMNS / 2 : paddle;
    const int next_ball = over ? below(draws.word[0], COLUMNS) : ball;
    state[i] = next_row;
    state[num_envs + i] = next_ball;
    state[2 * num_envs + i] = next_paddle;
    draw(obs + CELLS * i, next_row, next_ball, next_paddle);
    reward[i] = over ? (paddle == ball ? 1.f : -1.f) : 0.f;
    terminated[i] = over;
    truncated[i] = 0;
    ended[i] = over;
}
