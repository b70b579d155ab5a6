"""FFM: Juan et al., "Field-aware Factorization Machines for CTR Prediction", 2016."""

from fm_graph import FM, Batch, Tensor, Weights, tf
from fmchurn.training.compiled_batch import PackedBatch


class FFM(FM):
    """Feature i has a vector v[i, f] for each of F fields, and meets feature j with the one for
    j's field f(j). The score is b + Σᵢ wᵢxᵢ + Σᵢ<ⱼ ⟨v[i, f(j)], v[j, f(i)]⟩xᵢxⱼ."""

    @property
    def factor_count(self) -> int:
        return self.field_count * self.fm_v_size  # a row of V holds the F vectors

    def forward(self, x: Batch, weights: Weights) -> Tensor:
        output_count, field_count, k = max([1, *self.class_axis]), self.field_count, self.fm_v_size
        v = tf.reshape(x.gather_rows(weights.v), [-1, output_count, field_count, k])
        if isinstance(x, PackedBatch) and x.has_field_columns:  # the same sum, without `by_field`
            pairs = x.sum_field_pairs(v)
        else:
            # by_field[:, f, :, g] is the sum of xᵢ·v[i, g] over the features i of field f.
            by_field = x.dot_fields(v)  # [B, F, outputs, F, k]
            products = tf.reduce_sum(by_field * tf.transpose(by_field, [0, 3, 2, 1, 4]), [1, 3, 4])
            # That counts each pair twice, and each feature once with itself.
            own_vectors = tf.gather(v, x.get_fields(), axis=2, batch_dims=1)
            pairs = 0.5 * (products - x.dot(x.sum_factors(own_vectors**2), power=2))
        return weights.b + x.dot(weights.w) + tf.reshape(pairs, [-1, *self.class_axis])
