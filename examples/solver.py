"""Conjugate gradients for a heat equation. Choose the backend with UNIGRAPH_BACKEND.

One iteration is seven small kernels, and its scalars stay on the device, so it can be captured.
The kernels round after every operation and sum in a fixed order: all backends give the same bits.
"""

import argparse
import hashlib

import numpy as np

import unigraph as ug

SIDE = 64
N = SIDE * SIDE
THREADS = 256

SOURCE = """
extern "C" __global__ void laplacian(double* out, const double* u, int side) {
    int i = blockIdx.x * blockDim.x + threadIdx.x, row = i / side, column = i % side;
    double sum = 4 * u[i];
    if (row > 0) sum -= u[i - side];
    if (row < side - 1) sum -= u[i + side];
    if (column > 0) sum -= u[i - 1];
    if (column < side - 1) sum -= u[i + 1];
    out[i] = sum;
}

extern "C" __global__ void dot(double* out, const double* a, const double* b, int n) {
    __shared__ double part[256];
    double sum = 0;
    for (int i = threadIdx.x; i < n; i += 256) sum += __dmul_rn(a[i], b[i]);
    part[threadIdx.x] = sum;
    for (int half = 128; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.x < half) part[threadIdx.x] += part[threadIdx.x + half];
    }
    if (threadIdx.x == 0) *out = part[0];
}

// out = x + sign * (top / bottom) * y
extern "C" __global__ void combine(double* out, const double* x, const double* y, double sign,
                                   const double* top, const double* bottom) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    out[i] = x[i] + __dmul_rn(sign * (*top / *bottom), y[i]);
}
"""


def laplacian_on_host(out, u, side):
    u = u.reshape(side, side)
    total = 4 * u
    total[1:] -= u[:-1]
    total[:-1] -= u[1:]
    total[:, 1:] -= u[:, :-1]
    total[:, :-1] -= u[:, 1:]
    out[:] = total.ravel()


def dot_on_host(out, a, b, n):
    part = sum((a * b).reshape(-1, THREADS))
    while len(part) > 1:
        part = np.add(*np.split(part, 2))
    out[:] = part


def combine_on_host(out, x, y, sign, top, bottom):
    out[:] = x + sign * (top / bottom) * y


laplacian = ug.Kernel(SOURCE, "laplacian", reference=laplacian_on_host)
dot = ug.Kernel(SOURCE, "dot", reference=dot_on_host)
combine = ug.Kernel(SOURCE, "combine", reference=combine_on_host)
EVERY_POINT = (N // THREADS, THREADS)


def inner(a, b):
    out = ug.empty(1, like=a)
    dot(1, THREADS, out, a, b, N)
    return out


class Solver:
    def __init__(self, heat):
        self.x = ug.zeros(N, "float64")
        self.residual, self.direction = ug.asarray(heat), ug.asarray(heat)
        self.error = inner(self.residual, self.residual)

    def iterate(self):
        image = ug.empty(like=self.x)
        laplacian(*EVERY_POINT, image, self.direction, SIDE)
        curvature = inner(self.direction, image)
        combine(*EVERY_POINT, self.x, self.x, self.direction, 1, self.error, curvature)
        combine(*EVERY_POINT, self.residual, self.residual, image, -1, self.error, curvature)
        error = inner(self.residual, self.residual)
        combine(*EVERY_POINT, self.direction, self.residual, self.direction, 1, error, self.error)
        ug.copy(self.error, error)


def solve(solver, iterate):
    iterations = 0
    while ug.to_numpy(solver.error)[0] > 1e-20:  # the host reads only between replays
        for _ in range(10):
            iterate()
        iterations += 10
    return ug.to_numpy(solver.x), iterations


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dot", metavar="FILE", help="dump the graph")
    arguments = parser.parse_args()
    heat = (np.arange(N) * 7 % 13) / 13

    solver = Solver(heat)
    with ug.graph(ug.CUDAGraph()) as graph:
        solver.iterate()
    x, iterations = solve(solver, graph.replay)
    if arguments.dot:
        graph.debug_dump(arguments.dot)

    other = Solver(heat)  # the same in one line
    iterate = ug.graphed(other.iterate)
    np.testing.assert_array_equal(x, solve(other, iterate)[0])

    eager = Solver(heat)
    np.testing.assert_array_equal(x, solve(eager, eager.iterate)[0])
    print(f"graphed: {iterate.stats().replays} replays")
    image = np.empty(N)
    laplacian_on_host(image, x, SIDE)
    print(
        f"{iterations} iterations, equal to eager; largest residual {abs(image - heat).max():.2e}"
    )
    print(f"hottest point {x.max():.12f}; sha256 {hashlib.sha256(x).hexdigest()[:16]}")


if __name__ == "__main__":
    main()
