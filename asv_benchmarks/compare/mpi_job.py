"""One rank of a timed `learn`, on images.npy in the working directory: mpiexec -n N python mpi_job.py ...

Rank 0 saves the bank as N.npz, and prints the seconds, then the bytes and the reductions of one iteration.
"""

import argparse
import time

import numpy as np
from mpi4py import MPI

import fastsep as fs


class CountingCommunicator(MPI.Intracomm):
    byte_count = 0
    reduction_count = 0

    def _count_reduction(self, buffer: np.ndarray) -> None:
        self.byte_count += buffer.nbytes
        self.reduction_count += 1

    def Allreduce(self, send_buffer: np.ndarray, receive_buffer: np.ndarray, *args: object, **kwargs: object) -> None:
        self._count_reduction(receive_buffer)
        super().Allreduce(send_buffer, receive_buffer, *args, **kwargs)

    def Iallreduce(
        self, send_buffer: np.ndarray, receive_buffer: np.ndarray, *args: object, **kwargs: object
    ) -> MPI.Request:
        self._count_reduction(receive_buffer)
        return super().Iallreduce(send_buffer, receive_buffer, *args, **kwargs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method")
    parser.add_argument("max_iter", type=int)
    parser.add_argument("repeat_count", type=int)
    arguments = parser.parse_args()
    comm = CountingCommunicator(MPI.COMM_WORLD)
    images = np.load("images.npy")[comm.rank :: comm.size]
    counters = []
    durations = []
    for _ in range(arguments.repeat_count):
        comm.Barrier()
        start = time.perf_counter()
        result = fs.learn(
            images,
            36,
            12,
            0.1,
            method=arguments.method,
            boundary="wrap",
            lowpass=None,
            tol=0,
            max_iter=arguments.max_iter,
            comm=comm,
            workers=1,
            callback=lambda step: counters.append((comm.byte_count, comm.reduction_count)),
        )
        durations.append(time.perf_counter() - start)
    if comm.rank == 0:
        result.bank.save(f"{comm.size}.npz")
        print(np.median(durations), *np.median(np.diff(counters, axis=0), axis=0))


if __name__ == "__main__":
    main()
