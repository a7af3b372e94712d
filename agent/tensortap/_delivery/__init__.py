"""From a record to the receiver: lanes, encoding, batches, retries and transports."""
