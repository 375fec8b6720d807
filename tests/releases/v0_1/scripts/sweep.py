"""Trains every combination: sweep.py run.dir=runs/rates optim.lr=1e-3,3e-3 seed=0,1

The same command skips the runs that are finished and continues the rest.
"""

from template.run.console import say
from template.run.failures import run_script

from template.config.command_line import Parser
from template.study.grid import plan
from template.study.launching import run_here, submit_array


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_config_files()
    parser.add_argument("--jobs", type=int, metavar="N", help="runs at once, each on its own GPU if there are GPUs")
    parser.add_argument("--slurm", action="store_true", help="submit the runs as an array of slurm/train.sbatch")
    parser.add_overrides(r"commas separate values, except in [a,b], in 'a,b' with its quotes, and as \,")
    args = parser.parse_intermixed_args()
    if args.jobs is not None and args.jobs < 1:
        parser.error("--jobs must be at least 1")

    jobs = plan(args.config, args.overrides)
    root, left = jobs[0].folder.parent, [job for job in jobs if not job.is_finished]
    say(f"{len(jobs)} runs in {root}, {len(left)} of them left to do. To compare them: python report.py {root}")
    root.mkdir(parents=True, exist_ok=True)
    if args.slurm and left:
        submit_array(left, args.jobs)
    else:
        run_here(left, args.jobs or 1)


if __name__ == "__main__":
    run_script(main)
