"""The rules in plain Python: slow, obvious, and sharing no code with the library."""

import math


def run(rule, values, min_scale=1e-6):
    """Yields (decision, scale, best, done) for each value after a finite baseline."""
    best, scale, done = values[0], 1.0, False
    for value in values[1:]:
        value = value if math.isfinite(value) else math.inf
        decision, finished = rule.judge(value, best)
        if decision != "K":
            scale = max(scale * rule.factor, min_scale)
        if decision != "R":
            best = min(best, value)
        done = done or finished or scale == min_scale
        yield decision, scale, best, done


class Nonmonotone:
    factor = 0.5

    def __init__(self, baseline, history):
        self.recorded, self.history = [baseline], history

    def judge(self, value, best):
        reference = max(self.recorded[-self.history :])
        full = len(self.recorded) >= self.history
        if value > reference:
            self.recorded.append(best)
            return "R", False
        self.recorded.append(value)
        return "C" if full and value + 0.01 * abs(value) > reference else "K", False


class NewBob:
    factor = 0.5

    def __init__(self, baseline, variant):
        self.previous, self.halving, self.judge = baseline, False, getattr(self, variant)

    def kaldi(self, value, best):
        accepted = value < self.previous
        gain = (self.previous - value) / abs(self.previous) if accepted else 0
        done = self.halving and gain < 0.001
        self.halving = self.halving or gain < 0.01
        self.previous = value if accepted else self.previous
        return "R" if not accepted else "C" if self.halving else "K", done

    def quicknet(self, value, best):
        small = best - value < 0.5
        done = self.halving and small
        self.halving = self.halving or small
        return "R" if value > best else "C" if self.halving else "K", done

    def speechbrain(self, value, best):
        return self._afresh(value, best, (self.previous - value) / abs(self.previous) < 0.0025)

    def returnn(self, value, best):
        return self._afresh(value, best, value + 0.01 * abs(value) > self.previous)

    def _afresh(self, value, best, cut):
        self.previous = best if value == math.inf else value
        return "R" if value == math.inf else "C" if cut else "K", False


class Plateau:
    def __init__(self, baseline, factor, patience, cooldown, revert):
        self.to_beat, self.misses, self.cooling = baseline, 0, 0
        self.factor, self.patience, self.cooldown, self.revert = factor, patience, cooldown, revert

    def judge(self, value, best):
        if value < self.to_beat - 1e-4 * abs(self.to_beat):
            self.to_beat, self.misses = value, 0
        elif not self.cooling:
            self.misses += 1
        self.cooling = max(self.cooling - 1, 0)
        if value < math.inf and self.misses < self.patience:
            return "K", False
        self.misses, self.cooling = 0, self.cooldown
        return "R" if value == math.inf or (self.revert and value > best) else "C", False


def algorithm_1(x, gradient, heldout, eta, steps, every, history, epsilon, idle):
    """The paper's SGD. A revert takes `idle` steps; `epsilon` selects the Armijo test."""
    best, best_value = x, heldout(x)
    recorded, decisions, waiting = [best_value], "", 0
    for k in range(1, steps + 1):
        g = gradient(x, k)
        if k % every == 0:
            value, reference = heldout(x), max(recorded[-history:])
            enough = 0.01 * abs(value) if epsilon is None else epsilon * eta * (g @ g)
            if value > reference:
                x, value, eta, waiting = best, best_value, eta / 2, idle
                g = gradient(x, k)
                decisions += "R"
            elif len(recorded) >= history and value > reference - enough:
                eta /= 2
                decisions += "C"
            else:
                decisions += "K"
            if value <= best_value:
                best, best_value = x, value
            recorded.append(value)
        if waiting:
            waiting -= 1
        else:
            x = x - eta * g
    return x, best, decisions
