// Where the ranks of a split model wait for each other.
#pragma once

#include "ops.h"

// The board that the next round writes to.
inline float* next_board(const Link& link) {
  return link.boards + link.round % 2 * link.board_floats;
}

// Ends a round that used the board's first `floats`. Afterwards the board has what every rank wrote
// to it, unless the link has failed.
void meet(Link& link, int64_t floats);
