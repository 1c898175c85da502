"""What each rank of a job runs in the distributed tests, on either transport."""
