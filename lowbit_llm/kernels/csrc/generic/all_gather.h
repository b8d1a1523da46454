// Ranks hand each other the floats that only one of them has computed.

// Each of `rows` has `width` floats, in parts. parts(row, visit) calls visit(values, count, is_own)
// for each part, in the same order on every rank. Exactly one rank owns a part.
template <class Parts>
void all_gather(Worker& worker, Link& link, int64_t rows, int64_t width, Parts&& parts) {
  constexpr int64_t kFewRows = 16;  // one worker copies these sooner than two barriers pass
  const auto copy = [&](int64_t row, float* board, bool sends) {
    parts(row, [&](float* values, int64_t count, bool is_own) {
      if (is_own && sends) std::memcpy(board, values, count * sizeof(float));
      if (!is_own && !sends) std::memcpy(values, board, count * sizeof(float));
      board += count;
    });
  };
  const int64_t most = link.board_floats / width;
  for (int64_t first = 0; first < rows; first += most) {
    const int64_t count = std::min(most, rows - first);
    if (count <= kFewRows) {
      worker.share(1, [&](int64_t) {
        float* const board = next_board(link);
        for (int64_t row = 0; row < count; ++row) copy(first + row, board + row * width, true);
        meet(link, count * width);
        for (int64_t row = 0; row < count; ++row) copy(first + row, board + row * width, false);
      });
      continue;
    }
    float* const board = next_board(link);
    worker.share(count, [&](int64_t row) { copy(first + row, board + row * width, true); });
    worker.share(1, [&](int64_t) { meet(link, count * width); });
    worker.share(count, [&](int64_t row) { copy(first + row, board + row * width, false); });
  }
}
