"""The operations' arguments. Each mirrors the struct of its name in its kernel's header, field by field."""

from ctypes import Structure, c_float, c_int32, c_void_p

from headrace.ops.cpu.native import Cache, DeltaNet, Heads, Matrix, Norm, Rotary, Rows, Site, fields


class InsertOp(Structure):
    _fields_ = fields(Rows, "output") + fields(c_int32, "part")


class NormalizeOp(Structure):
    _fields_ = fields(Rows, "input output") + fields(Norm, "norm") + fields(c_int32, "adds")


class ScaleOp(Structure):
    _fields_ = fields(Rows, "output") + fields(c_float, "factor")


class CapOp(Structure):
    _fields_ = fields(Rows, "output") + fields(c_float, "cap")


class GateOp(Structure):
    _fields_ = fields(Rows, "by output") + fields(c_int32, "activation")


class EmbedOp(Structure):
    _fields_ = fields(Rows, "output") + fields(Matrix, "matrix") + fields(c_float, "scale")


class Epilogue(Structure):
    _fields_ = fields(c_int32, "adds gated activation") + fields(c_float, "cap")


class LinearOp(Structure):
    _fields_ = (
        fields(Rows, "input output")
        + fields(Norm, "norm")
        + fields(Matrix, "matrix")
        + fields(Epilogue, "epilogue")
    )


class LoraOp(Structure):
    _fields_ = fields(Rows, "input output") + fields(Norm, "norm") + fields(Site, "site")


class RotateOp(Structure):
    _fields_ = (
        fields(Rows, "rows")
        + fields(Heads, "heads")
        + fields(Cache, "cache")
        + fields(Rotary, "rotary")
        + fields(Norm, "query_norm key_norm value_norm")
    )


class AttendOp(Structure):
    _fields_ = (
        fields(Rows, "queries output")
        + fields(Heads, "heads")
        + fields(Cache, "cache")
        + fields(c_void_p, "sinks")
        + fields(c_int32, "window hides_first")
        + fields(c_float, "scale cap")
    )


class SavedRowsOp(Structure):
    _fields_ = fields(Rows, "rows") + fields(Cache, "cache")


class MoveOutputsOp(Structure):
    _fields_ = fields(Rows, "rows")


class KeepOutputsOp(Structure):
    _fields_ = ()


class PerHeadOp(Structure):
    _fields_ = (
        fields(Rows, "input output") + fields(Matrix, "matrices") + fields(c_int32, "num_heads num_passed")
    )


class RouteOp(Structure):
    _fields_ = (
        fields(Rows, "input choices normed logits")
        + fields(Norm, "norm")
        + fields(c_void_p, "matrix bias choice_bias scales")
        + fields(c_int32, "top_k sigmoid num_groups top_groups renormalize")
        + fields(Site, "site")
    )


class MixExpertsOp(Structure):
    _fields_ = (
        fields(Rows, "input choices output places pairs groups encoded scales gated results")
        + fields(Norm, "norm")
        + fields(Matrix, "gate_up down")
        + fields(c_int32, "num_experts top_k expert_size activation")
        + fields(Site, "gate_up_site down_site")
    )


class RecurOp(Structure):
    _fields_ = (
        fields(Rows, "input output")
        + fields(DeltaNet, "net")
        + fields(Cache, "snapshots")
        + fields(c_void_p, "slots convolution decay_rates decay_biases")
        + fields(Norm, "norm")
    )
