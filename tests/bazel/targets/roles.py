def role(rank):
    if rank == 1:
        return "only rank 1 runs this line"
    if rank == 99:
        return "no rank runs this line"
    return "only rank 0 runs this line"
