PRAGMA page_size = 1024;
PRAGMA journal_mode = wal;
PRAGMA application_id = 1836085621;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE counts (state TEXT, queue TEXT, name TEXT, n INTEGER NOT NULL, PRIMARY KEY (state, queue, name))
WITHOUT ROWID;
INSERT INTO "counts" VALUES('done','default','$',1);
INSERT INTO "counts" VALUES('done','default','echo',2);
INSERT INTO "counts" VALUES('done','default','square',2);
INSERT INTO "counts" VALUES('done','high','echo',1);
INSERT INTO "counts" VALUES('fail','default','$',1);
INSERT INTO "counts" VALUES('fail','default','invert',2);
INSERT INTO "counts" VALUES('fail','default','kills_runner',1);
INSERT INTO "counts" VALUES('fail','default','kills_worker',1);
INSERT INTO "counts" VALUES('hold','default','$',1);
INSERT INTO "counts" VALUES('retry','default','$',1);
INSERT INTO "counts" VALUES('retry','default','flaky',1);
INSERT INTO "counts" VALUES('retry','default','invert',0);
INSERT INTO "counts" VALUES('retry','default','kills_worker',0);
INSERT INTO "counts" VALUES('running','default','$',1);
INSERT INTO "counts" VALUES('running','default','echo',0);
INSERT INTO "counts" VALUES('running','default','flaky',0);
INSERT INTO "counts" VALUES('running','default','invert',0);
INSERT INTO "counts" VALUES('running','default','kills_runner',0);
INSERT INTO "counts" VALUES('running','default','kills_worker',0);
INSERT INTO "counts" VALUES('running','default','square',0);
INSERT INTO "counts" VALUES('running','high','echo',0);
INSERT INTO "counts" VALUES('running','high','stalls',1);
INSERT INTO "counts" VALUES('todo','default','$',0);
INSERT INTO "counts" VALUES('todo','default','echo',4);
INSERT INTO "counts" VALUES('todo','default','flaky',0);
INSERT INTO "counts" VALUES('todo','default','invert',0);
INSERT INTO "counts" VALUES('todo','default','kills_runner',0);
INSERT INTO "counts" VALUES('todo','default','kills_worker',0);
INSERT INTO "counts" VALUES('todo','default','square',1);
INSERT INTO "counts" VALUES('todo','high','echo',1);
INSERT INTO "counts" VALUES('todo','high','stalls',0);
INSERT INTO "counts" VALUES('todo','nächtlich:1','$',1);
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
    result    TEXT
);
INSERT INTO "jobs" VALUES(1,'663e8811a3a7e1ea20895248c5','echo','default','done',1,0,0,1,NULL,4952300110.0913305,1699999994.806266,1699999995.087396,1699999995.091331,NULL,'[["kept"],{}]','[["kept"],{}]');
INSERT INTO "jobs" VALUES(2,'663e8811ee0ec1ea20895248c6','echo','default','done',1,0,0,1,NULL,1700604795.151311,1699999995.111040,1699999995.147644,1699999995.151311,NULL,'[["expires"],{}]','[["expires"],{}]');
INSERT INTO "jobs" VALUES(3,'done: é','echo','high','done',1,0,0,0,NULL,NULL,1699999995.115465,1699999995.144911,1699999995.147222,NULL,'[["\u00e9\udcff\n",1180591620717411303424,0.1,null],{"key":{"a":[true]}}]','[["\u00e9\udcff\n",1180591620717411303424,0.1,null],{"key":{"a":[true]}}]');
INSERT INTO "jobs" VALUES(4,'raised','invert','default','fail',2,2,0,0,NULL,NULL,1699999995.116480,1699999995.151775,1699999995.163655,'ZeroDivisionError: division by zero','[[0],{}]','{"traceback": "mpqueue._codec.exceptions.RemoteTraceback: \n\"\"\"\nTraceback (most recent call last):\n  File \"/app/mpqueue/_worker/runner.py\", line 75, in run\n    value = self._scope.function(*marshal.loads(payload))\n            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/mpqueue/durable/execution.py\", line 38, in execute\n    value = (late or _calls[name])(JobInfo(job_id, name, queue, attempt, args, kwargs, len(payload)))\n            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/mpqueue/durable/execution.py\", line 43, in call_task\n    result = call_through(middleware, job, task) if middleware else task(*job.args, **job.kwargs)\n                                                                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/mpqueue/durable/task.py\", line 51, in __call__\n    return self.fn(*args, **kwargs)\n           ^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/tasks.py\", line 37, in invert\n    return 1 / x\n           ~~^~~\nZeroDivisionError: division by zero\n\"\"\"\n\nThe above exception was the direct cause of the following exception:\n\nZeroDivisionError: division by zero\n"}');
INSERT INTO "jobs" VALUES(5,'crashed','kills_worker','default','fail',2,2,0,0,NULL,NULL,1699999995.119531,1699999995.164326,1699999995.167358,'mpqueue.errors.WorkerCrashed: the job crashed: its worker (pid 1359) was killed by SIGKILL, most likely by the system for lack of memory, or by another program','[[],{}]','{"traceback": "mpqueue.errors.WorkerCrashed: the job crashed: its worker (pid 1359) was killed by SIGKILL, most likely by the system for lack of memory, or by another program\n"}');
INSERT INTO "jobs" VALUES(6,'square:625565eeb0442aaf39a6b604f3a7ff0e','square','default','done',1,0,0,0,NULL,NULL,1699999995.181146,1699999995.212067,1699999995.214638,NULL,'[[2],{}]','4');
INSERT INTO "jobs" VALUES(7,'square:49539c4bfe033e07a6665051ac8b336a','square','default','done',1,0,0,0,NULL,NULL,1699999995.181146,1699999995.212067,1699999995.214638,NULL,'[[3],{}]','9');
INSERT INTO "jobs" VALUES(8,'invert:bc898fa79ed7beb9a6c9499ec86d9296','invert','default','fail',2,2,0,0,NULL,NULL,1699999995.222643,1699999995.257262,1699999995.262157,'ZeroDivisionError: division by zero','[[0],{}]','{"traceback": "mpqueue._codec.exceptions.RemoteTraceback: \n\"\"\"\nTraceback (most recent call last):\n  File \"/app/mpqueue/_worker/runner.py\", line 75, in run\n    value = self._scope.function(*marshal.loads(payload))\n            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/mpqueue/durable/execution.py\", line 38, in execute\n    value = (late or _calls[name])(JobInfo(job_id, name, queue, attempt, args, kwargs, len(payload)))\n            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/mpqueue/durable/execution.py\", line 43, in call_task\n    result = call_through(middleware, job, task) if middleware else task(*job.args, **job.kwargs)\n                                                                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/mpqueue/durable/task.py\", line 51, in __call__\n    return self.fn(*args, **kwargs)\n           ^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/tasks.py\", line 37, in invert\n    return 1 / x\n           ~~^~~\nZeroDivisionError: division by zero\n\"\"\"\n\nThe above exception was the direct cause of the following exception:\n\nZeroDivisionError: division by zero\n"}');
INSERT INTO "jobs" VALUES(9,'''two words'' $''\xff''','$','default','done',1,0,0,0,NULL,NULL,1699999995.421866,1699999996.215833,1699999996.229581,NULL,'[["two words","\udcff"],{"data":"extra"}]','{"exit_code": 0, "stdout": "two words|\udcff|extra|", "stderr": ""}');
INSERT INTO "jobs" VALUES(10,'fails','$','default','fail',1,1,0,0,NULL,NULL,1699999995.599729,1699999996.215833,1699999996.241608,'exit code 3','[["fails"],{}]','{"exit_code": 3, "stdout": "", "stderr": "no good\n"}');
INSERT INTO "jobs" VALUES(11,'deadly','kills_runner','default','fail',3,0,3,0,NULL,NULL,1699999996.333482,1699999997.954879,1699999998.080527,'its runner died 3 times while it held this job','[[],{}]',NULL);
INSERT INTO "jobs" VALUES(12,'retrying','flaky','default','retry',1,1,0,0,NULL,1700000623.912767,1699999998.105217,1699999999.548880,1699999999.564767,'OSError: not yet','[[],{}]','{"traceback": "mpqueue._codec.exceptions.RemoteTraceback: \n\"\"\"\nTraceback (most recent call last):\n  File \"/app/mpqueue/_worker/runner.py\", line 75, in run\n    value = self._scope.function(*marshal.loads(payload))\n            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/mpqueue/durable/execution.py\", line 38, in execute\n    value = (late or _calls[name])(JobInfo(job_id, name, queue, attempt, args, kwargs, len(payload)))\n            ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/mpqueue/durable/execution.py\", line 43, in call_task\n    result = call_through(middleware, job, task) if middleware else task(*job.args, **job.kwargs)\n                                                                    ^^^^^^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/mpqueue/durable/task.py\", line 51, in __call__\n    return self.fn(*args, **kwargs)\n           ^^^^^^^^^^^^^^^^^^^^^^^^\n  File \"/app/tasks.py\", line 42, in flaky\n    raise OSError(\"not yet\")\nOSError: not yet\n\"\"\"\n\nThe above exception was the direct cause of the following exception:\n\nOSError: not yet\n"}');
INSERT INTO "jobs" VALUES(13,'orphan','stalls','high','running',1,0,0,0,'example:1491:8b4c7bac',NULL,1699999998.108087,1699999999.548271,NULL,NULL,'[[],{}]',NULL);
INSERT INTO "jobs" VALUES(14,'flaky','$','default','retry',1,1,0,0,NULL,1700000613.585619,1699999998.260944,1699999999.606025,1699999999.619168,'exit code 1','[["flaky"],{}]','{"exit_code": 1, "stdout": "", "stderr": ""}');
INSERT INTO "jobs" VALUES(15,'stalls','$','default','running',1,0,0,0,'example:1492:d6ae0738',NULL,1699999998.457198,1699999999.606025,NULL,NULL,'[["stalls"],{}]',NULL);
INSERT INTO "jobs" VALUES(16,'waiting','echo','high','todo',0,0,0,0,NULL,NULL,1699999999.653239,NULL,NULL,NULL,'[[1],{}]',NULL);
INSERT INTO "jobs" VALUES(17,'663e881643d051ea20895248c7-0','echo','default','todo',0,0,0,1,NULL,NULL,1699999999.656607,NULL,NULL,NULL,'[[2],{}]',NULL);
INSERT INTO "jobs" VALUES(18,'663e881643d051ea20895248c7-1','echo','default','todo',0,0,0,1,NULL,NULL,1699999999.656607,NULL,NULL,NULL,'[[3],{}]',NULL);
INSERT INTO "jobs" VALUES(19,'soon','echo','default','todo',0,0,0,0,NULL,1700000059.660398,1699999999.660398,NULL,NULL,NULL,'[[4],{}]',NULL);
INSERT INTO "jobs" VALUES(20,'far','echo','default','todo',0,0,0,0,NULL,4952300114.6642704,1699999999.664270,NULL,NULL,NULL,'[[5],{}]',NULL);
INSERT INTO "jobs" VALUES(21,'square:6e1ed2c6fa22a39bf10af951c9937cf1','square','default','todo',0,0,0,0,NULL,NULL,1699999999.668648,NULL,NULL,NULL,'[[4],{}]',NULL);
INSERT INTO "jobs" VALUES(22,'waits','$','nächtlich:1','todo',0,0,0,0,NULL,NULL,1699999999.841970,NULL,NULL,NULL,'[["waits"],{}]',NULL);
INSERT INTO "jobs" VALUES(23,'held','$','default','hold',0,0,0,0,NULL,NULL,1700000000.011273,NULL,NULL,'not today','[["held"],{}]',NULL);
CREATE TABLE kv (key BLOB PRIMARY KEY, value BLOB NOT NULL);
INSERT INTO "kv" VALUES(X'76616C75653A6B6579',X'76616C756520FF');
INSERT INTO "kv" VALUES(X'6C6F636B',X'757067726164696E67');
CREATE TABLE leases (runner TEXT PRIMARY KEY, about TEXT NOT NULL, ends REAL NOT NULL);
INSERT INTO "leases" VALUES('example:1491:8b4c7bac','{"host": "example", "machine": "00000000-0000-0000-0000-000000000000 pid:[1]", "processes": [[1491, "1121807"], [1506, "1121904"], [1508, "1121905"]]}',1700000029.538728);
INSERT INTO "leases" VALUES('example:1492:d6ae0738','{"host": "example", "machine": "00000000-0000-0000-0000-000000000000 pid:[1]", "processes": [[1492, "1121808"], [1515, "1121913"], [1516, "1121914"]]}',1700000029.605186);
CREATE INDEX ready ON jobs (queue, name) WHERE state = 'todo' AND due IS NULL;
CREATE INDEX unsettled ON jobs (state) WHERE state != 'todo' AND state != 'done';
CREATE INDEX timers ON jobs (due) WHERE due IS NOT NULL;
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
COMMIT;
