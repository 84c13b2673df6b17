"""Records the decoder's forward pass once, so that a step is a single call without the GIL."""

from dataclasses import dataclass

from headrace.ops.cpu import arguments, native
from headrace.ops.cpu.arguments import Epilogue
from headrace.ops.cpu.native import Norm, OpKind, padded
from headrace.ops.cpu.packing import Packed, PackedExperts
from headrace.ops.cpu.program import Recording, Rows, new_rows
from headrace.ops.lora import ExpertSites, Site
from headrace.ops.parts import Activation, DeltaNet, Heads, Router, SavedRows, Stacked, Stateful


@dataclass(frozen=True, slots=True)
class Blocks:
    """One part's cache."""

    cache: native.Cache
    part: Stateful
    slots: int | None  # the address of a delta net's running states


def describe_heads(heads: Heads) -> native.Heads:
    return native.Heads(heads.num_heads, heads.num_kv_heads, heads.size, heads.latent_size)


def describe_net(net: DeltaNet) -> native.DeltaNet:
    return native.DeltaNet(net.num_key_heads, net.num_value_heads, net.key_size, net.value_size, net.width)


def _describe_site(site: Site | None) -> native.Site | None:
    return native.Site(site.first_segment, site.num_segments) if site else None


class Recorder:
    """Implements `Ops`."""

    def __init__(self, recording: Recording) -> None:
        self._recording, self._record = recording, recording.add

    def embed(self, table: Packed, scale: float = 1.0) -> Rows:
        output = new_rows(table.input_size)
        self._record(OpKind.EMBED, arguments.EmbedOp, output=output, matrix=table.matrix, scale=scale)
        return output

    def insert_embeddings(self, residual: Rows, part: int = 0) -> Rows:
        self._record(OpKind.INSERT, arguments.InsertOp, output=residual, part=part)
        return residual

    def linear(self, x: Rows, norm: Norm | None, matrix: Packed | Stacked) -> Rows:
        if isinstance(matrix, Packed):
            return self._multiply(x, norm, matrix, new_rows(matrix.size), Epilogue())
        # Each product writes its padding too. The next one writes over that, and the last has room for it.
        output, start = new_rows(sum(each.size for each in matrix.matrices) + native.PADDING), 0
        for each in matrix.matrices:
            self._multiply(x, norm, each, self.columns(output, start, each.size), Epilogue())
            start += each.size
        return self.columns(output, 0, start)

    def gated_linear(
        self, x: Rows, norm: Norm | None, matrix: Packed | Stacked, activation: Activation
    ) -> Rows:
        if isinstance(matrix, Stacked):
            gate, up = (self.linear(x, norm, each) for each in matrix.matrices)
            return self.gate(up, gate, activation)
        epilogue = Epilogue(gated=True, activation=activation)
        return self._multiply(x, norm, matrix, new_rows(matrix.size), epilogue)

    def add_linear(self, residual: Rows, x: Rows, matrix: Packed, norm: Norm | None = None) -> Rows:
        if norm is None:
            return self._multiply(x, None, matrix, residual, Epilogue(adds=True))
        return self.add(residual, self.linear(x, None, matrix), norm)

    def linear_per_head(self, x: Rows, matrices: Packed, num_passed: int = 0) -> Rows:
        assert x.size == matrices.count * (num_passed + matrices.input_size)
        output = new_rows(matrices.count * (num_passed + matrices.size))
        self._record(
            OpKind.PER_HEAD,
            arguments.PerHeadOp,
            input=x,
            output=output,
            matrices=matrices.matrix,
            num_heads=matrices.count,
            num_passed=num_passed,
        )
        return output

    def add_lora(self, residual: Rows, x: Rows | None, norm: Norm | None, site: Site) -> Rows:
        self._record(
            OpKind.LORA, arguments.LoraOp, input=x, output=residual, norm=norm, site=_describe_site(site)
        )
        return residual

    def rotate_and_store(self, x: Rows, heads: Heads, cache: Blocks | None) -> Rows:
        self._rotate(OpKind.ROTATE, x, heads, cache)
        return self.columns(x, 0, heads.num_heads * heads.size)

    def store_latent(self, x: Rows, heads: Heads, cache: Blocks) -> None:
        self._rotate(OpKind.STORE_LATENT, x, heads, cache)

    def attend(self, queries: Rows, heads: Heads, cache: Blocks) -> Rows:
        output = new_rows(heads.num_heads * heads.value_size)
        self._record(
            OpKind.ATTEND,
            arguments.AttendOp,
            queries=queries,
            output=output,
            heads=describe_heads(heads),
            cache=cache.cache,
            sinks=heads.sinks,
            window=heads.window,
            hides_first=heads.hides_first,
            scale=heads.scale,
            cap=heads.cap,
        )
        return output

    def recur(self, x: Rows, net: DeltaNet, cache: Blocks) -> Rows:
        output = new_rows(net.num_value_heads * net.value_size)
        assert x.size == net.num_channels + output.size + 2 * net.num_value_heads
        self._record(
            OpKind.RECUR,
            arguments.RecurOp,
            input=x,
            output=output,
            net=describe_net(net),
            snapshots=cache.cache,
            slots=cache.slots,
            convolution=net.convolution,
            decay_rates=net.decay_rates,
            decay_biases=net.decay_biases,
            norm=net.norm,
        )
        return output

    def route(self, x: Rows, norm: Norm | None, router: Router) -> Rows:
        choices = new_rows(2 * router.top_k)  # an expert and a weight for each
        self._record(
            OpKind.ROUTE,
            arguments.RouteOp,
            input=x,
            choices=choices,
            normed=new_rows(x.size),
            logits=new_rows(router.num_experts),
            norm=norm,
            matrix=router.matrix,
            bias=router.bias,
            choice_bias=router.choice_bias,
            scales=router.scales,
            top_k=router.top_k,
            sigmoid=router.sigmoid,
            num_groups=router.num_groups,
            top_groups=router.top_groups,
            renormalize=router.renormalize,
            site=_describe_site(router.site),
        )
        return choices

    def mix_experts(
        self,
        x: Rows,
        norm: Norm | None,
        choices: Rows,
        experts: PackedExperts,
        activation: Activation,
        sites: ExpertSites | None = None,
    ) -> Rows:
        gate_up, down, top_k = experts.gate_up, experts.down, choices.size // 2
        assert x.size == gate_up.input_size and gate_up.gated == (sites is None)
        output, encoded_size = new_rows(down.size), max(gate_up.matrix.encoded_size, down.matrix.encoded_size)
        self._record(
            OpKind.MIX_EXPERTS,
            arguments.MixExpertsOp,
            input=x,
            choices=choices,
            output=output,
            places=new_rows(top_k),
            pairs=new_rows(top_k),
            groups=new_rows(3 * (top_k + 1)),  # an ExpertGroup is three numbers
            encoded=new_rows(top_k * encoded_size // 2),  # in 16 bits
            scales=new_rows(top_k),
            gated=new_rows(top_k * padded(gate_up.size)),
            results=new_rows(top_k * padded(down.size)),
            norm=norm,
            gate_up=gate_up.matrix,
            down=down.matrix,
            num_experts=down.count,
            top_k=top_k,
            expert_size=down.input_size,
            activation=activation,
            gate_up_site=_describe_site(sites.gate_up if sites else None),
            down_site=_describe_site(sites.down if sites else None),
        )
        return output

    def save(self, x: Rows, cache: Blocks) -> None:
        self._record(OpKind.SAVE, arguments.SavedRowsOp, rows=x, cache=cache.cache)

    def previous(self, cache: Blocks) -> Rows:
        assert isinstance(cache.part, SavedRows)
        output = new_rows(cache.part.size)
        self._record(OpKind.PREVIOUS, arguments.SavedRowsOp, rows=output, cache=cache.cache)
        return output

    def normalize(self, x: Rows, norm: Norm) -> Rows:
        output = new_rows(x.size)
        self._record(OpKind.NORMALIZE, arguments.NormalizeOp, input=x, output=output, norm=norm)
        return output

    def add(self, residual: Rows, x: Rows, norm: Norm | None = None) -> Rows:
        assert x.size == residual.size
        self._record(OpKind.NORMALIZE, arguments.NormalizeOp, input=x, output=residual, norm=norm, adds=True)
        return residual

    def scale(self, residual: Rows, factor: float) -> Rows:
        self._record(OpKind.SCALE, arguments.ScaleOp, output=residual, factor=factor)
        return residual

    def soft_cap(self, residual: Rows, cap: float) -> Rows:
        self._record(OpKind.CAP, arguments.CapOp, output=residual, cap=cap)
        return residual

    def gate(self, residual: Rows, by: Rows, activation: Activation) -> Rows:
        assert by.size in (1, residual.size)
        self._record(OpKind.GATE, arguments.GateOp, by=by, output=residual, activation=activation)
        return residual

    def columns(self, x: Rows, start: int, size: int) -> Rows:
        assert start + size <= x.size
        return Rows(x.value, x.start + start, size)

    def total(self, residual: Rows) -> Rows:
        return residual

    def keep_outputs(self, *rows: Rows) -> tuple[Rows, ...]:
        # Queries lie in the rows that they were rotated in, which may be kept too.
        for value in dict.fromkeys(each.value for each in rows):
            self._record(OpKind.MOVE_OUTPUTS, arguments.MoveOutputsOp, rows=Rows(value, 0, value.size))
        self._record(OpKind.KEEP_OUTPUTS, arguments.KeepOutputsOp)
        return rows

    def project_output(self, x: Rows, norm: Norm, matrix: Packed | None, cap: float = 0.0) -> Rows:
        if matrix is None:
            return self.normalize(x, norm)
        return self._multiply(x, norm, matrix, new_rows(matrix.size), Epilogue(cap=cap))

    def _multiply(self, x: Rows, norm: Norm | None, matrix: Packed, output: Rows, epilogue: Epilogue) -> Rows:
        assert (x.size, output.size) == (matrix.input_size, matrix.size)
        self._record(
            OpKind.LINEAR,
            arguments.LinearOp,
            input=x,
            output=output,
            norm=norm,
            matrix=matrix.matrix,
            epilogue=epilogue,
        )
        return output

    def _rotate(self, kind: OpKind, x: Rows, heads: Heads, cache: Blocks | None) -> None:
        self._record(
            kind,
            arguments.RotateOp,
            rows=x,
            heads=describe_heads(heads),
            cache=None if cache is None else cache.cache,
            rotary=heads.rotary,
            query_norm=heads.query_norm,
            key_norm=heads.key_norm,
            value_norm=heads.value_norm,
        )
