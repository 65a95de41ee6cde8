"""The mixture of softmaxes (Yang, Dai, Salakhutdinov and Cohen, 2018).

P(word) is the mean of K softmaxes that share their weights, each over its own latent vector,
tanh(latent @ x), and weighted by softmax(prior @ x).
Arrays of N K rows have the K rows of each token together.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from rnnlm.arithmetic import ceil_div
from rnnlm.backend.formula import Value, add, exp, same, tanh
from rnnlm.backend.plain import Backend, Softmax
from rnnlm.backend.program import Array
from rnnlm.model.dropout import dropper
from rnnlm.model.feedforward import project
from rnnlm.model.layer import Context, Phase
from rnnlm.model.outputs.base import Stages
from rnnlm.model.outputs.softmax import WordLogits, all_logprobs, softmax_buffers, softmax_loss
from rnnlm.model.parameters import ParameterSpec


def _latent(x: Value, bias: Value) -> Value:
    return tanh(x + bias)


def _latent_backward(d_latent: Value, latent: Value) -> Value:
    return d_latent * (1 - latent * latent)


def _log_share(x: Value, first: Value, first_share: Value) -> Value:
    return x - first + first_share


def _by_bayes(joint: Value, log_posterior: Value) -> Value:
    return joint - log_posterior


def _loss_shares(weight: Value, log_prior: Value, log_posterior: Value) -> tuple[Value, Value]:
    """-> (the share of the loss that falls on a softmax, the gradient of its prior's logit)"""
    share = weight * exp(log_posterior)
    return share, weight * exp(log_prior) - share


def _log_softmax(backend: Backend, x: Array) -> Array:
    rows, count = x.shape
    first_share, result = backend.zeros(rows, 1), backend.zeros(rows, count)
    backend.softmax(Softmax(x, backend.zeros(1, count), backend.zeros(rows, 1, np.uint32), first_share))
    backend.map(_log_share, result, x, x[:, :1], first_share)
    return result


class MixtureOutput(WordLogits):
    keys = ("tied", "mixtures", "size", "latent_dropout")

    @property
    def width(self) -> int:
        return self.config.size or self.input_sizes[0]

    @property
    def mixture_names(self) -> list[str]:
        return [f"{self.name}.{name}" for name in ("prior_weight", "latent_weight", "latent_bias")]

    def tensors(self) -> dict[str, ParameterSpec]:
        count, (size,) = self.config.mixtures, self.input_sizes
        shapes = (count, size), (count * self.width, size), (count * self.width,)
        own = {
            name: ParameterSpec(shape, size**-0.5)
            for name, shape in zip(self.mixture_names, shapes, strict=True)
        }
        return super().tensors() | own

    def predict(self, context: Context, x: Array, loss_weights: Array | None) -> Array:
        backend, count = context.backend, self.config.mixtures
        prior, prior_backward = project(context, self.mixture_names[0], x)
        log_prior, (latent, latent_backward) = _log_softmax(backend, prior), self._latent(context, x)
        wide = self._widened(context)

        def mix(tokens: slice) -> Array:
            """Fill in these tokens' ln P. Returns the log of each softmax's share of it."""
            joint = backend.zeros(len(log_prior[tokens]), count)
            backend.map(add, joint, log_prior[tokens], wide.logprob.reshape(-1, count)[tokens])
            log_posterior = _log_softmax(backend, joint)
            backend.map(_by_bayes, context.logprob[tokens], joint[:, :1], log_posterior[:, :1])
            return log_posterior

        if loss_weights is None:
            softmax_loss(wide, latent, self.names, wide.targets, wide.logprob, None)
            mix(slice(None))
            return None

        weight, bias = context.weights.operands[self.names[0]], context.weights[self.names[1]]
        chunk = ceil_div(len(x), ceil_div(len(x) * count, backend.chunk_rows(self.size, learning=True)))
        logits, d_logits = softmax_buffers(context, chunk * count, self.size, learning=True)
        assert d_logits is not None
        shares, d_latent, d_prior = wide.zeros(1), wide.zeros(self.width), context.zeros(count)
        for start in range(0, len(x), chunk):
            tokens, rows = slice(start, start + chunk), slice(start * count, (start + chunk) * count)
            used = slice(len(latent[rows]))
            job = Softmax(logits[used], bias, wide.targets[rows], wide.logprob[rows])
            backend.matmul(job.logits, latent[rows], context.transposed(self.names[0]))
            # A softmax's gradient is weighted by its share of the result, so it is taken twice.
            backend.softmax(job)
            outputs = [shares.reshape(-1, count)[tokens], d_prior[tokens]]
            backend.map(_loss_shares, outputs, loss_weights[tokens], log_prior[tokens], mix(tokens))
            backend.softmax(job := replace(job, weights=shares[rows], gradient=d_logits[used]))
            (d_weight, adding_weight), (d_bias, adding_bias) = map(context.gradient, self.names)
            gradients = d_latent[rows], d_weight, d_bias
            backend.logits_backward(job, latent[rows], weight, gradients, (adding_weight, adding_bias))
        d_x, (d_x_by_prior,) = latent_backward(d_latent), prior_backward(d_prior)
        backend.map(add, d_x, d_x, d_x_by_prior)
        return d_x

    def distribution(self, context: Context, x: Array) -> Callable[[], np.ndarray]:
        read_prior = self._prior(context, x)
        read_each = all_logprobs(self._widened(context), self._latent(context, x)[0], self.names)

        def read() -> np.ndarray:
            joint = read_each().reshape(len(x), self.config.mixtures, -1)
            joint += read_prior()[:, :, None]
            top = joint.max(axis=1)
            joint -= top[:, None]
            return top + np.log(np.exp(joint, out=joint).sum(axis=1))

        return read

    @property
    def stages(self) -> Stages:
        return Stages(np.zeros(self.config.mixtures, int), self._prior, self._one_softmax)

    def _prior(self, context: Context, x: Array) -> Callable[[], np.ndarray]:
        log_prior = _log_softmax(context.backend, project(context, self.mixture_names[0], x)[0])
        return lambda: context.backend.download(log_prior)

    def _one_softmax(self, context: Context, x: Array) -> Callable[[], np.ndarray]:
        backend, rows, logits = context.backend, context.zeros(1, np.uint32), context.zeros(self.size)
        firsts = backend.array(np.arange(len(x))[:, None] * self.config.mixtures, np.uint32)
        backend.map(add, rows, firsts, context.targets)
        backend.matmul(
            logits, backend.take(self._latent(context, x)[0], rows), context.transposed(self.names[0])
        )
        backend.map(add, logits, logits, context.weights[self.names[1]])
        return lambda: backend.download(logits)

    def _widened(self, context: Context) -> Context:
        """The same window with a row for each softmax of each token."""
        backend, count = context.backend, self.config.mixtures
        shape = replace(context.shape, steps=count * context.shape.steps)
        targets = backend.take(
            context.targets, backend.array(np.arange(shape.rows)[:, None] // count, np.uint32)
        )
        return replace(context, shape=shape, targets=targets, logprob=backend.zeros(shape.rows, 1))

    def _latent(self, context: Context, x: Array) -> tuple[Array, Callable[[Array], Array]]:
        """The latent vectors, an operand [N K, width], and the way from their gradient to x's."""
        backend, count, width, shape = context.backend, self.config.mixtures, self.width, context.shape
        _, weight, bias = self.mixture_names
        activated = kept = context.zeros(count * width)
        backend.matmul(activated, x, context.transposed(weight))
        backend.map(_latent, activated, activated, context.weights[bias])
        if dropping := context.phase is Phase.TRAIN and self.config.latent_dropout > 0:
            sequences = shape.first_sequence + np.arange(shape.rows)[:, None] % shape.sequences
            drop = dropper(
                context,
                self.name,
                self.config.latent_dropout,
                backend.array(sequences, np.uint32),
                count * width,
            )
            kept = drop(context.zeros(count * width), activated)
        latent = backend.zeros(count * shape.rows, width, backend.operand_type)
        parts = [slice(start, start + width) for start in range(0, count * width, width)]
        for number, part in enumerate(parts):
            backend.map(same, latent[number::count], kept[:, part])

        def backward(d_latent: Array) -> Array:
            d_activated, d_x = context.zeros(count * width, backend.operand_type), context.zeros(x.shape[1])
            for number, part in enumerate(parts):
                backend.map(
                    _latent_backward, d_activated[:, part], d_latent[number::count], activated[:, part]
                )
            if dropping:
                drop(d_activated, d_activated)
            backend.matmul(d_x, d_activated, context.weights.operands[weight])
            context.linear_gradients(weight, bias, d_activated, x)
            return d_x

        return latent, backward
