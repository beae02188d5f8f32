"""Looking at values: what each holds, found without running the user's code or loading what is lazy."""
