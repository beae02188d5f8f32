CREATE TABLE jobs (
    seq       INTEGER PRIMARY KEY,
    id        TEXT NOT NULL UNIQUE,
    name      TEXT NOT NULL,
    queue     TEXT NOT NULL,
    state     TEXT NOT NULL DEFAULT 'todo',
    attempts  INTEGER NOT NULL DEFAULT 0,
    failures  INTEGER NOT NULL DEFAULT 0,
    deaths    INTEGER NOT NULL DEFAULT 0,
    transient INTEGER NOT NULL,
    runner    TEXT,
    due       REAL,
    pushed    REAL NOT NULL,
    started   REAL,
    ended     REAL,
    error     TEXT,
    payload   TEXT NOT NULL,
    result    TEXT,
    basis     TEXT,
    receipt   TEXT
);

-- Partial indexes, so that a push writes to one of the three.
CREATE INDEX ready ON jobs (queue, name) WHERE state = 'todo' AND due IS NULL;

CREATE INDEX unsettled ON jobs (state) WHERE state != 'todo' AND state != 'done';

CREATE INDEX timers ON jobs (due) WHERE due IS NOT NULL;

CREATE TABLE counts (state TEXT, queue TEXT, name TEXT, n INTEGER NOT NULL, PRIMARY KEY (state, queue, name))
WITHOUT ROWID;

CREATE TRIGGER count_new AFTER INSERT ON jobs BEGIN
    INSERT INTO counts VALUES (new.state, new.queue, new.name, 1)
    ON CONFLICT (state, queue, name) DO UPDATE SET n = n + 1;
END;

CREATE TRIGGER count_moved AFTER UPDATE OF state ON jobs BEGIN
    UPDATE counts SET n = n - 1 WHERE state = old.state AND queue = old.queue AND name = old.name;
    INSERT INTO counts VALUES (new.state, new.queue, new.name, 1)
    ON CONFLICT (state, queue, name) DO UPDATE SET n = n + 1;
END;

CREATE TRIGGER count_removed AFTER DELETE ON jobs BEGIN
    UPDATE counts SET n = n - 1 WHERE state = old.state AND queue = old.queue AND name = old.name;
END;

CREATE TABLE leases (runner TEXT PRIMARY KEY, about TEXT NOT NULL, ends REAL NOT NULL);

CREATE TABLE kv (key BLOB PRIMARY KEY, value BLOB NOT NULL);
