"""The article's training loop: a dense broadcast, and feed_dict and summaries on every step.

It does not shuffle, and its batches are converted to dense arrays before training starts.
"""

import io
import sys
from itertools import islice

import numpy as np
import tensorflow.compat.v1 as tf
from sklearn.datasets import load_svmlight_file

BATCH_SIZE, BATCH_COUNT, STEP_COUNT, FEATURE_COUNT, FACTOR_COUNT = 2048, 25, 400, 186, 8

with open(sys.argv[1], "rb") as file:
    head = io.BytesIO(b"".join(islice(file, BATCH_SIZE * BATCH_COUNT)))
rows, labels = load_svmlight_file(head, n_features=FEATURE_COUNT, zero_based=True, dtype=np.float32)
x_batches, y_batches = np.split(rows.toarray(), BATCH_COUNT), np.split(labels, BATCH_COUNT)

with tf.Graph().as_default(), tf.Session() as session:
    x, y = tf.placeholder(tf.float32, [None, FEATURE_COUNT]), tf.placeholder(tf.float32, [None])
    w = tf.get_variable("w", [FEATURE_COUNT])
    v = tf.get_variable("v", [FEATURE_COUNT, FACTOR_COUNT])
    b = tf.Variable(0.0)
    products = x[:, :, None] * v  # [B, n, k]
    interactions = tf.square(tf.reduce_sum(products, 1)) - tf.reduce_sum(tf.square(products), 1)
    score = b + tf.reduce_sum(x * w, 1) + 0.5 * tf.reduce_sum(interactions, 1)
    loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels=y, logits=score))
    auc = tf.metrics.auc(y, tf.sigmoid(score))
    tf.summary.scalar("loss", loss)
    tf.summary.scalar("auc", auc[0])
    tf.summary.histogram("w", w)
    tf.summary.histogram("v", v)
    fetches = [tf.train.AdamOptimizer(0.1).minimize(loss), auc, tf.summary.merge_all()]
    session.run([tf.global_variables_initializer(), tf.local_variables_initializer()])
    writer = tf.summary.FileWriter("article.log")
    for step in range(1, STEP_COUNT + 1):
        feed = {x: x_batches[step % BATCH_COUNT], y: y_batches[step % BATCH_COUNT]}
        summary = session.run(fetches, feed)[-1]
        writer.add_summary(summary, step)
        if step % 20 == 0:
            print(f"step: {step}")
