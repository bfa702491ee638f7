#!/bin/sh
#SBATCH --job-name="my fit"
#SBATCH --output="/data/.ckptorch/my fit/ckptorch.log"
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@9
#SBATCH --nodes=1
#SBATCH --ntasks=1
#SBATCH --time=240
#SBATCH --time-min=9
#SBATCH --cpus-per-task=4
#SBATCH --mem=8192M
#SBATCH --gres=gpu:1
#SBATCH --partition=short,long
#SBATCH --account=lab
#SBATCH --requeue
#SBATCH --comment="50% \"done\""
#SBATCH -Cavx2
#SBATCH --exclude=n7
trap '' USR1  # The warning may come before ckptorch listens for it.
exec /venv/bin/python allocate '/data/.ckptorch/my fit' slurm TICKET >>'/data/.ckptorch/my fit/ckptorch.log' 2>&1
