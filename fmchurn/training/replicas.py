"""Data-parallel replicas, whose weights and optimizer state are averaged, also across workers."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial, reduce
from operator import iadd

import numpy as np

from fm_graph import Tensor, tf
from fmchurn.training.batching import get_next_yield_step
from fmchurn.training.job import TrainingJob
from fmchurn.training.trainer import Trainer
from fmchurn.utils import tf_runtime
from fmchurn.utils.tf_runtime import Session

MAX_BLOCK_ELEMENTS = 1 << 20  # of V in one sparse average, which bounds its memory

type Arrays = list[np.ndarray]


class Replicas:
    """This worker's replicas, each with a session and a thread. `primary` is the logged one.

    All of them start from the state that `primary` has on the chief.
    """

    def __init__(self, primary: Trainer, job: TrainingJob) -> None:
        self._job, self._trainers, self._is_closing = job, [primary], False
        self._pool = ThreadPoolExecutor(len(job.batches))
        if job.replica_count == 1:
            return
        tables = primary.fm.updater.row_variables  # empty unless the updates are row-wise
        self._sparse_sync = SparseVariableSync(tables) if tables else None
        variables = primary.steps.synchronized_variables
        self._dense_variables = [v for v in variables if all(v is not table for table in tables)]
        if job.cluster.size > 1:
            self._sum_state([float(job.cluster.is_chief)])
        state = primary.state if job.batches[1:] else None
        for _ in job.batches[1:]:
            session = tf.Session("", primary.session.graph, tf_runtime.make_session_config())
            self._trainers.append(Trainer(primary.steps, session, state))
        self._reset_updated_rows()

    def iter_steps(self, intervals: Sequence[int]) -> Iterator[int]:
        """Yield the steps of `primary.run`. At a sync step, every replica has reached that step."""
        last_step = self._job.last_step
        primary, *others = (
            trainer.run(batches, last_step, intervals)
            for trainer, batches in zip(self._trainers, self._job.batches, strict=True)
        )
        step = self._trainers[0].step
        while step < last_step:
            sync_step = get_next_yield_step(step, self._job.sync_intervals, last_step)
            futures = [self._pool.submit(self._run_until, steps, sync_step) for steps in others]
            while (step := next(primary)) < sync_step:
                yield step
            for future in futures:
                future.result()
            yield step

    def average_state(self) -> None:
        """Give every replica the mean of all replicas' states, weighted by their row counts."""
        if self._job.replica_count > 1:
            row_count = self._job.statistics.row_count
            self._sum_state([batches.row_count / row_count for batches in self._job.batches])

    def close(self) -> None:
        """Stop the threads, and close every session but that of `primary`."""
        self._is_closing = True
        self._pool.shutdown()
        for trainer in self._trainers[1:]:
            trainer.session.close()

    def _run_until(self, steps: Iterator[int], last_step: int) -> None:
        while next(steps) < last_step and not self._is_closing:
            pass

    def _sum_state(self, weights: Sequence[float]) -> None:
        """Give every replica the weighted sum of the states. `weights` has one per replica."""
        sessions = [trainer.session for trainer in self._trainers]

        def sum_variables(read: Callable[..., Arrays], write: Callable[..., None]) -> None:
            by_variable = zip(*self._pool.map(read, sessions, weights), strict=True)
            totals = self._job.cluster.sum_arrays([reduce(iadd, arrays) for arrays in by_variable])
            list(self._pool.map(partial(write, totals), sessions))

        sum_variables(self._read_dense, self._write_dense)
        if sync := self._sparse_sync:
            for block in sync.split_blocks(self._find_updated_rows()):
                sum_variables(partial(sync.read_rows, block), partial(sync.write_rows, block))
            self._reset_updated_rows()

    def _read_dense(self, session: Session, weight: float) -> Arrays:
        return [array * np.float32(weight) for array in session.run(self._dense_variables)]

    def _write_dense(self, arrays: Arrays, session: Session) -> None:
        tf_runtime.assign_variables(session, self._dense_variables, arrays)

    def _reset_updated_rows(self) -> None:
        """Restart the tracking. The replicas are equal now, so only updated rows can differ."""
        for trainer in self._trainers if self._sparse_sync else []:
            trainer.updated_rows = np.zeros(trainer.fm.feature_size + 1, bool)

    def _find_updated_rows(self) -> np.ndarray:
        """Return the indices of the rows that any replica updated; all rows before tracking."""
        masks = [t.updated_rows for t in self._trainers if t.updated_rows is not None]
        if not masks:
            return np.arange(self._job.settings.feature_size)
        return np.flatnonzero(self._job.cluster.reduce_any(reduce(np.logical_or, masks)[:-1]))


class SparseVariableSync:
    """Reads and writes rows of `tables`, in blocks of one size so that each op compiles once."""

    def __init__(self, tables: list[Tensor]) -> None:
        row_size = max(table.shape[1:].num_elements() for table in tables)
        self._block_size = min(max(MAX_BLOCK_ELEMENTS // row_size, 1), int(tables[0].shape[0]))

        def read() -> list[Tensor]:
            return [self._weight * tf.gather(table, self._indices) for table in tables]

        def write() -> Tensor:
            for table, rows in zip(tables, self._new_rows, strict=True):
                scatter = tf.raw_ops.ResourceScatterUpdate
                scatter(resource=table.handle, indices=self._indices, updates=rows)
            return tf.zeros([])  # a session can fetch a function only if it has an output

        with tables[0].graph.as_default(), tf.name_scope("averaging"):
            self._indices = tf.placeholder(tf.int32, [self._block_size])
            self._weight = tf.placeholder(tf.float32, [])
            self._read_op = tf_runtime.compile_with_xla(read)()
            self._new_rows = tuple(tf.placeholder(tf.float32, rows.shape) for rows in self._read_op)
            self._write_op = tf_runtime.compile_with_xla(write)()

    def split_blocks(self, indices: np.ndarray) -> np.ndarray:
        """Return `indices` with shape [block_count, block_size], padded with the last index."""
        padded = np.pad(indices.astype(np.int32), (0, -len(indices) % self._block_size), "edge")
        return padded.reshape(-1, self._block_size)

    def read_rows(self, block: np.ndarray, session: Session, weight: float) -> Arrays:
        """Return each table's rows at the indices `block`, times `weight`."""
        return session.run(self._read_op, {self._indices: block, self._weight: weight})

    def write_rows(self, block: np.ndarray, arrays: Arrays, session: Session) -> None:
        """Replace each table's rows at the indices `block` with its entry in `arrays`."""
        session.run(self._write_op, {self._indices: block, self._new_rows: tuple(arrays)})
