/* MPI ranks that exchange short and long messages all the time. Rank 0 is driven like gate.py. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

enum { COUNT = 1 << 16 };
static long mine[COUNT], sums[COUNT];

int main(int argc, char **argv) {
    int rank, allowed = 0;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 6; usleep(20000)) {
        FILE *gate = fopen("gate", "r");
        (void)!fscanf(gate, "%d", &allowed);
        fclose(gate);
        MPI_Bcast(&allowed, 1, MPI_INT, 0, MPI_COMM_WORLD);
        for (int i = 0; i < COUNT; i++)
            mine[i] = step * rank + i;
        MPI_Allreduce(mine, sums, COUNT, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        if (allowed > step && rank == 0)
            dprintf(1, "step %d %ld\n", step, sums[0] + sums[COUNT - 1]);
        step += allowed > step;
    }
    return MPI_Finalize();
}
