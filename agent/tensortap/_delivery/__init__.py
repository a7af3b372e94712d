"""From a record to its receiver.

`pipeline` wires the way: `buffer`, `encode`, `queue` (in memory or in the `spool`), `sender`, and a
`transport`, which speaks `grpc` or `http` on a `connection`.
"""
