"""A slow simulator that follows the runtime's loop line by line, for several steps.

It shares no code with the real one. For shard="parameters" it knows plain chains only.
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
            getattr(self, f"_step_{self.plan.shard}")()
            ends.append(self.now)
        return ends[-1] - ends[-2]

    def _step_none(self):
        self._forward(self.profile.optimizer_seconds * self.overlap)
        self._backward()
        if not self.overlap:
            self._wait()
            self.now += self.profile.optimizer_seconds

    def _step_optimizer(self):
        self._forward(0)
        self._backward()
        self._wait()
        self.now += self.profile.optimizer_seconds / self.profile.world
        self._begin(gathers=True)
        self._launch()
        if not self.overlap:
            self._wait()

    def _step_parameters(self):
        parameters = self.profile.parameters
        runs = groupby(range(len(parameters)), lambda index: parameters[index].layer)
        layers = [set(run) for _, run in runs]
        again = {p[0] for kind, parts in self.plan.operations if kind == "regather" for p in parts}
        ends = [parameters[min(layer)].needed for layer in layers[1:]]
        self._begin(gathers=True)
        for layer, end in zip(layers, [*ends, self.profile.forward_seconds]):
            self._use(layer)
            self._compute(end)
            self.whole -= layer & again
        self._begin(gathers=False)
        for layer in reversed(layers):
            self._use(layer)
            self._compute(parameters[min(layer)].ready)
            self.whole -= layer
            self.ready |= layer
        self._launch()
        self._wait()
        self.now += self.profile.optimizer_seconds / self.profile.world

    def _forward(self, stepping):
        parameters = self.profile.parameters
        trained = sum(p.nbytes for p in parameters if p.trainable)
        self.position = 0.0
        for index, p in enumerate(parameters):
            self._compute(p.needed)
            self._wait({index})
            self.now += stepping * p.trainable * p.nbytes / trained
        self._compute(self.profile.forward_seconds)

    def _backward(self):
        self._begin(gathers=False)
        for index, p in sorted(enumerate(self.profile.parameters), key=lambda e: e[1].ready):
            self._compute(p.ready)
            self.ready.add(index)
            self._launch()
        self._compute(self.profile.backward_seconds)

    def _begin(self, gathers):
        assert not self.queue
        self.queue = [op for op in self.plan.operations if (op.kind == "gather") == gathers]
        self.position, self.ready, self.sent = 0.0, set(), []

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
            if operation.kind in _LINKS:
                nbytes = sum(
                    self.plan.parameters[i].nbytes for i in self.whole | _indices(operation)
                )
                if limit is not None and nbytes > limit:
                    break
                self.whole |= _indices(operation)
                self.peak = max(self.peak, nbytes)
            elif not _indices(operation) <= self.ready:
                break
            self.now += self.profile.launch_seconds
            link = self.profile.links[_LINKS.get(operation.kind, operation.kind)]
            seconds = link.latency + self.plan.nbytes(operation) / link.bytes_per_second
            self.link_free = max(self.link_free, self.now) + seconds
            self.sent.append((self.queue.pop(0), self.link_free))
        while limit is not None:
            flying = [e for e in self.sent if e[0].kind == "reduce_scatter" and e[1] > self.now]
            if len(flying) < 2 or sum(self.plan.nbytes(op) for op, _ in flying) <= limit / 2:
                break
            self.now = flying[0][1]

    def _wait(self, indices=None):
        for operation, finish in self.sent:
            if indices is None or _indices(operation) & indices:
                self.now = max(self.now, finish)


def _indices(operation):
    return {part.parameter for part in operation.parts}
