// The packed layout of a quantized matrix.
//
// Its strips and panels lie as matrix.h says, and a strip is a run of the units of codes.h. The groups'
// scales, in the checkpoint's own type, and their zero points are [panel][group][kPanelOutputs].
#pragma once

#include "codes.h"
#include "matrix.h"
#include "tile.h"

namespace headrace {

// One group of a panel. A weight is (what is read - zero) * scale * its row's scale.
struct Group {
  Floats scales[kPanelStrips], zeros[kPanelStrips];
};

// Neighbouring spans of a panel: `count` of `size` inputs, from `column` on.
struct SpanRun {
  long panel;
  uint32_t column;
  int size, count;
};

// The first or the last kLanes of 2 * kLanes E4M3 numbers. With a zero before its exponent, each is the
// float16 of a 256th of its value, subnormals included.
inline Floats from_fp8(const char* from, int half) {
  return from_float16(half_of((Words)((Shorts)widen_int8(from) << 7) & 0xbf80bf80u, half)) * 256.0f;
}

template <class Code>
struct QuantizedMatrix {
  const Matrix& matrix;

  char* strip_of(long output) const { return find_strip(matrix, output, matrix.inputs / kUnitInputs<Code> * Code::kUnitBytes); }

  // The strip that begins at `output`, whose rows' scales are written. Lane i takes row rows[i] of `codes`.
  void write(Workspace& own, long output, const Codes& codes, const int32_t* rows) const {
    const uint8_t* sources[kLanes];
    for (int lane = 0; lane < kLanes; lane++) {
      sources[lane] = reinterpret_cast<const uint8_t*>(codes.data) + rows[lane] * codes.stride;
    }
    if constexpr (std::is_same_v<Code, Fp8Code>) {
      uint8_t* recoded = reinterpret_cast<uint8_t*>(own.halves.reserve(kLanes * codes.row_bytes / 2));
      for (int lane = 0; lane < kLanes; lane++, recoded += codes.row_bytes) {
        matrix.scales[output + lane] *= Code::recode(sources[lane], codes.row_bytes, recoded);
        sources[lane] = recoded;
      }
    }
    char* to = strip_of(output);
    for (long offset = 0; offset < codes.row_bytes; offset += 4, to += sizeof(Words)) {
      uint32_t words[kLanes] = {};
      const long bytes = codes.row_bytes - offset;
      for (int lane = 0; lane < kLanes; lane++) {
        const uint8_t* from = sources[lane] + offset;
        bytes >= 4 ? std::memcpy(words + lane, from, 4) : std::memcpy(words + lane, from, bytes);
      }
      Code::write(to, load<Words>(words));
    }
  }

  void read_row(long output, long size, float* out) const {
    constexpr int kStepInputs = Code::Dot::kStepInputs;
    const long panel = output / kPanelOutputs, strip = output / kLanes % kPanelStrips, lane = output % kLanes;
    const char* unit = strip_of(output);
    Group group;
    for (long column = 0; column < matrix.inputs; unit += Code::kUnitBytes) {
      if (column % kLeastSpan == 0) read_group(panel, column, group);
      const float zero = group.zeros[strip][lane], scale = group.scales[strip][lane] * matrix.scales[output];
      for (int step = 0; step < Code::kSteps; step++) {
        const uint32_t word = Code::read(unit, step)[lane];
        for (int i = 0; i < kStepInputs; i++, column++) {
          const float value = kStepInputs == 2 ? static_cast<int16_t>(word >> (16 * i)) : static_cast<QuadByte>(word >> (8 * i));
          const long input = matrix.order ? matrix.order[column] : column;
          if (input < size) out[input] = (value - zero) * scale * Code::kFactor;
        }
      }
    }
  }

  // The group that has this column.
  void read_group(long panel, uint32_t column, Group& group) const {
    read_scales({panel, column, kLeastSpan, 1}, &group);
    read_zeros({panel, column, kLeastSpan, 1}, &group);
  }

  void read_scales(SpanRun run, Group* groups) const {
    const auto convert = [&](long bytes, auto read) {
      for_each_span(run, matrix.group_scales, bytes, [&](int span, const char* from) {
        unrolled<kPanelStrips>([&](int v) { groups[span].scales[v] = read(from + v * kLanes * bytes, v); });
      });
    };
    switch (matrix.scale_type) {
      case kNoScales:
        for (int span = 0; span < run.count; span++) std::fill_n(groups[span].scales, kPanelStrips, splat(1.0f));
        return;
      case kFloat32Scales:
        return convert(4, [](const char* from, int) { return load<Floats>(from); });
      case kFloat16Scales:
        return convert(2, [](const char* from, int) { return from_float16(load<Halves>(from)); });
      case kBfloat16Scales:
        return convert(2, [](const char* from, int) { return low_bfloat16(widen_halves(load<Halves>(from))); });
      case kFp8Scales:
        return convert(1, [](const char* from, int v) { return from_fp8(from - v % 2 * kLanes, v % 2); });
    }
  }

  void read_zeros(SpanRun run, Group* groups) const {
    if (!matrix.zeros) {
      for (int span = 0; span < run.count; span++) std::fill_n(groups[span].zeros, kPanelStrips, splat(Code::kOffset));
      return;
    }
    for_each_span(run, reinterpret_cast<const char*>(matrix.zeros), 1, [&](int span, const char* from) {
      unrolled<kPanelStrips>([&](int v) { groups[span].zeros[v] = from_int8(from + v * kLanes) + Code::kOffset; });
    });
  }

 private:
  static constexpr long kGroupsAhead = 16;

  // Calls body(span, its group's part of `numbers`), where each output has `bytes` of them for a group.
  template <class Body>
  [[gnu::always_inline]] void for_each_span(SpanRun run, const char* numbers, long bytes, Body body) const {
    const uint32_t group_size = matrix.group_size;
    const long group_bytes = kPanelOutputs * bytes;
    const char* from = numbers + (run.panel * matrix.num_groups + run.column / group_size) * group_bytes;
    for (uint32_t span = 0, within = run.column % group_size; span < uint32_t(run.count); span++) {
      body(span, from);
      for (long line = 0; line < group_bytes; line += 64) fetch_line(from + kGroupsAhead * group_bytes + line);
      if ((within += run.size) == group_size) from += group_bytes, within = 0;
    }
  }
};

// Packs `count` outputs from `first` on, both multiples of kLanes. Output first + i is row rows[i] of `codes`.
inline void pack_codes(Step& step, const Matrix& matrix, const Codes& codes, const int32_t* rows, long first, long count) {
  step.team.run(count / kLanes, [&](long strip) {
    with_code(matrix.storage, [&](auto code) {
      QuantizedMatrix<decltype(code)>{matrix}.write(step.own, first + strip * kLanes, codes, rows + strip * kLanes);
    });
  });
}

}  // namespace headrace
