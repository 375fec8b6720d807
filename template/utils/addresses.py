"""Where the processes of a job meet, under any launcher."""

import functools
import os
import re
import zlib

from .errors import UserError
from .processes import world_info_from_env


@functools.cache
def master_address() -> tuple[str, int]:
    env = os.environ
    # All processes of a job work out the same port, and another job gets another.
    names = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT")
    job = "/".join(env[name] for name in names if name in env) or str(os.getppid())
    port = int(env.get("MASTER_PORT") or 15000 + zlib.crc32(job.encode()) % 15000)
    if env.get("MASTER_ADDR"):
        return env["MASTER_ADDR"], port
    world_size = world_info_from_env()[2]
    nodes = env.get("SLURM_STEP_NODELIST") or env.get("SLURM_JOB_NODELIST", "")
    local_size = env.get("OMPI_COMM_WORLD_LOCAL_SIZE") or env.get("MPI_LOCALNRANKS")
    if int(local_size or world_size) == world_size and not re.search(r"[,\[]", nodes):
        return "127.0.0.1", port
    if nodes:
        return re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0], port
    if mpirun_host := re.search(r"tcp://([\d.]+)", env.get("OMPI_MCA_orte_hnp_uri", "")):
        return mpirun_host[1], port
    raise UserError("this job spans machines: set MASTER_ADDR to the machine of rank 0, and MASTER_PORT, on all")
