"""Trains every combination: sweep.py run.dir=runs/rates optim.lr=1e-3,3e-3 seed=0,1

The same command skips the runs that are finished and continues the rest.
"""

from accelerate_template import Parser, run_script, run_sweep


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_config_files()
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at once, each on its own GPUs if there are GPUs")
    parser.add_argument("--processes", type=int, default=1, metavar="N", help="for each run")
    parser.add_argument("--slurm", action="store_true", help="submit the runs as an array of slurm/train.sbatch")
    parser.add_overrides(r"commas separate values, except in [a,b], in 'a,b' with its quotes, and as \,")
    args = parser.parse_intermixed_args()
    if (args.jobs is not None and args.jobs < 1) or args.processes < 1:
        parser.error("--jobs and --processes must be at least 1")
    run_sweep(args.config, args.overrides, args.jobs, args.slurm, args.processes)


if __name__ == "__main__":
    run_script(main)
