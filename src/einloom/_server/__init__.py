"""`einloom serve`.

HTTP (`guard`, `endpoint`) --> a vendor's form (`api/`) --> a job --> the `dispatcher` --> the `worker`'s thread
"""
