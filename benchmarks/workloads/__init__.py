"""One module a family of workloads, each with a list named `WORKLOADS`."""
