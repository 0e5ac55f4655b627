"""fc.init: joins the job that torchrun, mpirun or srun has started."""
