"""DeepFM: Guo et al., "DeepFM: A Factorization-Machine based Neural Network for CTR Prediction",
2017."""

import math

from fm_graph import FM, Batch, Tensor, Weights, tf


class DeepFM(FM):
    """The FM's score plus that of a multilayer perceptron on the same embeddings, V.

    Its input is each field's embedding. If the fields are unknown, all features form one field.
    """

    hidden_sizes = (64, 32)
    dropout_rate = 0.1

    def forward(self, x: Batch, weights: Weights) -> Tensor:
        embeddings = x.dot(weights.v) if self.feature_fields is None else x.dot_fields(weights.v)
        hidden = tf.reshape(embeddings, [-1, math.prod(embeddings.shape.as_list()[1:])])
        for index, size in enumerate(self.hidden_sizes):
            hidden = tf.nn.relu(self.apply_layer(hidden, size, index))
            hidden = self.apply_dropout(hidden, self.dropout_rate, index)
        deep = self.apply_layer(hidden, math.prod(self.class_axis), len(self.hidden_sizes))
        return super().forward(x, weights) + tf.reshape(deep, [-1, *self.class_axis])

    def apply_layer(self, inputs: Tensor, size: int, index: int) -> Tensor:
        """Return the affine layer `index` of `inputs`, shape [B, size]."""
        shape = [inputs.shape.as_list()[1], size]
        initializer = tf.glorot_normal_initializer(seed=self.seed + 2 + index)
        kernel = tf.get_variable(f"deep/kernel_{index}", shape, initializer=initializer)
        bias = tf.get_variable(f"deep/bias_{index}", [size], initializer=tf.zeros_initializer())
        return tf.matmul(inputs, kernel) + bias
