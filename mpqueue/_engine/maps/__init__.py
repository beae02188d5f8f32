"""A map, from its input to its results. `Engine.new_map` makes one, and a front end takes its results by a `Reader`.

    Source ─ Capturer ─▶ Batcher ─▶ the channel ─▶ a worker ─▶ Map.finished ─▶ Reader
      └ the thread that feeds ┘                                        any one thread

The scheduler sends batches and settles them. Where no policy has a say, the threads that feed and read do so too, since
a hop through the scheduler costs more than a short map.
"""
