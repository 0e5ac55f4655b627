"""A slow simulator that follows the runtime's loop line by line, for several steps.

It shares no code with the real one. With sharded weights it knows plain chains only.
"""

from itertools import groupby

_LINKS = {"gather": "all_gather", "regather": "all_gather"}


class Literal:
    def __init__(self, plan, profile, overlap):
        self.plan, self.profile, self.overlap = plan, profile, overlap
        self.now = self.link_free = self.position = 0.0
        self.queue, self.sent, self.ready, self.whole, self.peak = [], [], set(), set(), 0

    def steady_step(self):
        ends = []
        for _ in range(4):
            self._forward()
            self._backward()
            self._step()
            ends.append(self.now)
        return ends[-1] - ends[-2]

    def _placed(self, *placements):
        return {i for i, how in enumerate(self.plan.placements) if how in placements}

    def _layers(self):
        parameters = self.profile.parameters
        if not self._placed("parameters"):
            return [{index} for index in range(len(parameters))]
        runs = groupby(range(len(parameters)), lambda index: parameters[index].layer)
        return [set(run) for _, run in runs]

    def _optimize(self, indices, world=1):
        sizes = [p.nbytes * p.trainable for p in self.profile.parameters]
        share = sum(sizes[index] for index in indices) / sum(sizes)
        self.now += self.profile.optimizer_seconds * share / world

    def _forward(self):
        again = {p[0] for kind, parts in self.plan.operations if kind == "regather" for p in parts}
        self._begin({"gather"}, "parameters")
        for layer in self._layers():
            self._compute(self.profile.parameters[min(layer)].needed)
            self._use(layer)
            if self.overlap:
                self._optimize(layer & self._placed("none"))
            self.whole -= layer & again
        self._compute(self.profile.forward_seconds)

    def _backward(self):
        self._begin({"regather", "reduce_scatter", "all_reduce"}, *self.plan.placements)
        self.sent = []
        parameters = self.profile.parameters
        for layer in sorted(
            self._layers(), key=lambda own: (parameters[min(own)].ready, -min(own))
        ):
            self._use(layer & self._placed("parameters"))
            self._compute(parameters[min(layer)].ready)
            self.whole -= layer
            self.ready |= layer
        self._launch()
        self._compute(self.profile.backward_seconds)
        self._wait(self._placed("optimizer", "parameters", *["none"] * (not self.overlap)))

    def _step(self):
        self._optimize(self._placed("local", *["none"] * (not self.overlap)))
        self._optimize(self._placed("optimizer", "parameters"), self.profile.world)
        self._begin({"gather"}, "optimizer")
        self._launch()
        if not self.overlap:
            self._wait(self._placed("optimizer"))

    def _begin(self, kinds, *placements):
        assert not self.queue
        placed = self._placed(*placements)
        self.queue = [
            op for op in self.plan.operations if op.kind in kinds and _indices(op) <= placed
        ]
        self.position, self.ready = 0.0, set()

    def _compute(self, position):
        self.now += position - self.position
        self.position = position

    def _use(self, layer):
        self._launch()
        assert not any(op.kind in _LINKS and _indices(op) & layer for op in self.queue)
        self._wait(layer)

    def _launch(self):
        limit = self.plan.memory_limit_bytes
        while self.queue:
            operation = self.queue[0]
            if operation.kind in _LINKS and _indices(operation) <= self._placed("parameters"):
                nbytes = sum(
                    self.plan.parameters[i].nbytes for i in self.whole | _indices(operation)
                )
                if limit is not None and nbytes > limit:
                    break
                self.whole |= _indices(operation)
                self.peak = max(self.peak, nbytes)
            elif operation.kind not in _LINKS and not _indices(operation) <= self.ready:
                break
            if operation.kind == "reduce_scatter":
                for finish in [end for op, end in self.sent if op.kind == operation.kind][:-1]:
                    self.now = max(self.now, finish)
            self.now += self.profile.launch_seconds
            link = self.profile.links[_LINKS.get(operation.kind, operation.kind)]
            seconds = link.latency + self.plan.nbytes(operation) / link.bytes_per_second
            self.link_free = max(self.link_free, self.now) + seconds
            self.sent.append((self.queue.pop(0), self.link_free))

    def _wait(self, indices):
        for operation, finish in self.sent:
            if _indices(operation) & indices:
                self.now = max(self.now, finish)


def _indices(operation):
    return {part.parameter for part in operation.parts}
