"""What runs in the children: the template, and the workers that it forks."""
