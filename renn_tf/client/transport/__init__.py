"""Send request rows to a bundle's servers over REST or gRPC, with deadlines and retries."""
