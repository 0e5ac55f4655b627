"""Plans and the workloads that they are made for. Nothing here imports torch."""
