// Norms, activations, and the small operations that a pass defers.
#pragma once

#include <cmath>

#include "pass.h"

namespace headrace {

// Writes whole vectors, so `out` needs room past `size`.
inline void rms_norm(const float* x, int size, Norm norm, float* out) {
  Floats squares{};
  int i = 0;
  for (; i + kLanes <= size; i += kLanes) {
    const Floats v = load<Floats>(x + i);
    squares = multiply_add(v, v, squares);
  }
  if (i < size) {
    const Floats v = lane_numbers() < size - i ? load<Floats>(x + i) : Floats{};
    squares = multiply_add(v, v, squares);
  }
  const float factor = 1.0f / std::sqrt(total(squares) / size + norm.epsilon);
  for (i = 0; i < size; i += kLanes) store(out + i, load<Floats>(x + i) * factor * load<Floats>(norm.weights + i));
}

// Each of ops/parts.py is factor * sigmoid(argument) * value. A NaN carries through.
inline Floats activate(Floats gate, Floats value, Activation activation) {
  Floats factor = gate, argument = gate;
  if (activation == kGelu) {
    argument = gate * (1.5957691f + 0.07135481f * gate * gate);
  } else if (activation == kSigmoid) {
    factor = gate == gate ? splat(1.0f) : gate;
  } else if (activation == kClampedSilu) {
    const Floats limit = splat(7.0f);
    factor = gate > limit ? limit : gate;
    argument = 1.702f * factor;
    value = larger(-limit, value > limit ? limit : value) + 1.0f;
  }
  return factor / over_sigmoid(argument) * value;
}

struct InsertOp {
  Rows output;
  int32_t part;
};

inline void insert_embedding(const Pass& pass, const InsertOp& op, long row) {
  const long size = op.output.size;
  const float* embedding = pass.row(row).embedding;
  if (!embedding || op.part * size >= pass.batch.embedding_size) return;
  const float* given = embedding + op.part * size;
  float* out = op.output[row];
  for (long i = 0; i < size; i++) out[i] = op.part ? out[i] + given[i] : given[i];
}

// Without a norm, it only adds.
struct NormalizeOp {
  Rows input, output;
  Norm norm;
  int32_t adds;  // to what the output holds
};

inline void normalize(Pass& pass, const NormalizeOp& op, long row) {
  const int size = op.input.size;
  const float* x = op.input[row];
  float* out = op.output[row];
  if (!op.adds) return rms_norm(x, size, op.norm, out);
  if (op.norm) {
    float* normed = pass.own.floats.reserve(size);
    rms_norm(x, size, op.norm, normed);
    x = normed;
  }
  for (int i = 0; i < size; i += kLanes) store(out + i, load<Floats>(out + i) + load<Floats>(x + i));
}

struct ScaleOp {
  Rows output;
  float factor;
};

inline void scale(const ScaleOp& op, long row) {
  float* out = op.output[row];
  for (int i = 0; i < op.output.size; i += kLanes) store(out + i, load<Floats>(out + i) * op.factor);
}

struct CapOp {
  Rows output;
  float cap;
};

inline void cap(const CapOp& op, long row) {
  float* out = op.output[row];
  for (int i = 0; i < op.output.size; i += kLanes) store(out + i, soft_cap(load<Floats>(out + i), op.cap));
}

struct GateOp {
  Rows by, output;
  Activation activation;
};

inline void gate(const GateOp& op, long row) {
  const float* by = op.by[row];
  float* out = op.output[row];
  for (int i = 0; i < op.output.size; i += kLanes) {
    const Floats gates = op.by.size == 1 ? splat(*by) : load<Floats>(by + i);
    store(out + i, activate(gates, load<Floats>(out + i), op.activation));
  }
}

[[gnu::noinline]] inline void Pass::apply(const Op& op, long row) {
  if (op.kind == kInsert) insert_embedding(*this, op.as<InsertOp>(), row);
  if (op.kind == kNormalize) normalize(*this, op.as<NormalizeOp>(), row);
  if (op.kind == kScale) scale(op.as<ScaleOp>(), row);
  if (op.kind == kCap) cap(op.as<CapOp>(), row);
  if (op.kind == kGate) gate(op.as<GateOp>(), row);
}

}  // namespace headrace
