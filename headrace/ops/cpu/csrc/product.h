// A packed matrix times encoded rows, with the bias, activation or residual after it.
#pragma once

#include "amx.h"
#include "epilogue.h"
#include "panel.h"

namespace headrace {

template <class Format>
class Product {
 public:
  // Where `matrix` holds several, such as all experts, the one to use begins at `first_panel`.
  Product(Workspace& own, const Matrix& matrix, Encoded inputs, Rows output, Epilogue epilogue, long first_panel = 0)
      : own_(own), matrix_(matrix), inputs_(inputs), first_panel_(first_panel), results_{output, epilogue, inputs.scales} {
    if (Format::kScaled || matrix.is_quantized()) results_.scales = matrix.scales + first_panel * kPanelOutputs;
    if (matrix.bias) results_.bias = matrix.bias + first_panel * kPanelOutputs;
  }

  long num_panels() const { return matrix_.outputs / kPanelOutputs; }

  // How many of `rows` to take at a time, so that they stay in the L2 cache while the panels pass by.
  long block_rows(long rows) const {
    const long most_rows = std::max(kBlockBytes / (2 * inputs_.stride), kLeastBlockRows);
    return round_up(divide_up(rows, divide_up(rows, most_rows)), uses_amx(rows) ? kAmxRows : Format::kTileRows);
  }

  // One panel of the outputs, for `rows` rows from `first` on. It uses the workspace's `halves`.
  [[gnu::noinline]] void multiply_panel(long panel, long first, long rows) const {
    const long bytes = rows * kPanelStrips * sizeof(Floats) + (uses_amx(rows) ? sizeof(AmxScratch) : 0);
    Floats* totals = reinterpret_cast<Floats*>(own_.halves.reserve(bytes / 2));
    const auto multiply = [&](auto code) {
      using Code = decltype(code);
      const Encoded inputs{inputs_[first], inputs_.stride, nullptr};
      if constexpr (kHasAmxProduct<Code>) {
        AmxScratch* scratch = reinterpret_cast<AmxScratch*>(totals + rows * kPanelStrips);
        if (uses_amx(rows)) return AmxProduct<Code>(matrix_, first_panel_ + panel, inputs, rows, totals, *scratch).run();
      }
      PanelProduct<Code>(matrix_, first_panel_ + panel, inputs, rows, totals).run();
    };
    if (matrix_.storage == kInt8 && !matrix_.group_size) {
      multiply(Expanded<UngroupedDot>{});
    } else if (matrix_.is_quantized()) {
      with_code(matrix_.storage, multiply);
    } else {
      matrix_.is_compact() ? multiply(Compact{}) : multiply(Expanded<PairDot<Format>>{});
    }
    results_.write(totals, first, rows, panel * kPanelOutputs);
  }

 private:
  static constexpr long kBlockBytes = 256 << 10, kLeastBlockRows = 66;

  bool uses_amx(long rows) const { return own_.uses_amx && suits_amx<Format>(matrix_, rows); }

  Workspace& own_;
  const Matrix& matrix_;
  const Encoded inputs_;
  const long first_panel_;
  Results results_;
};

}  // namespace headrace
