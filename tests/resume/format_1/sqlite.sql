PRAGMA page_size = 1024;
PRAGMA journal_mode = wal;
PRAGMA application_id = 1836085621;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE counts (state TEXT, queue TEXT, name TEXT, n INTEGER NOT NULL, PRIMARY KEY (state, queue, name))
WITHOUT ROWID;
INSERT INTO "counts" VALUES('done','$map','$',3);
INSERT INTO "counts" VALUES('done','default','dicts',1);
INSERT INTO "counts" VALUES('done','default','files',1);
INSERT INTO "counts" VALUES('done','default','numbers',2);
INSERT INTO "counts" VALUES('done','default','outputs',1);
INSERT INTO "counts" VALUES('done','default','version',2);
INSERT INTO "counts" VALUES('running','$map','$',0);
INSERT INTO "counts" VALUES('running','default','dicts',0);
INSERT INTO "counts" VALUES('running','default','files',0);
INSERT INTO "counts" VALUES('running','default','numbers',0);
INSERT INTO "counts" VALUES('running','default','outputs',0);
INSERT INTO "counts" VALUES('running','default','version',0);
INSERT INTO "counts" VALUES('todo','$map','$',0);
INSERT INTO "counts" VALUES('todo','default','dicts',0);
INSERT INTO "counts" VALUES('todo','default','files',0);
INSERT INTO "counts" VALUES('todo','default','numbers',1);
INSERT INTO "counts" VALUES('todo','default','outputs',0);
INSERT INTO "counts" VALUES('todo','default','version',0);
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
INSERT INTO "jobs" VALUES(1,'numbers:a17440fd863965fd4da1e48d5e546abf','numbers','default','done',1,0,0,0,NULL,NULL,1699999998.500034,1699999998.578722,1699999998.598470,NULL,'[[-1],{}]   	 	 						 		 		 	     		  		 	 				  		    	 			  		 	 			  ','1');
INSERT INTO "jobs" VALUES(2,'numbers:dc51df7dd3a5ef56fe2b5fcdd8fb3684','numbers','default','done',1,0,0,0,NULL,NULL,1699999998.500034,1699999998.599005,1699999998.601869,NULL,'[[-2.5],{}]   	 	 						 		 		 	     		  		 	 				  		    	 			  		 	 			  ','2.5');
INSERT INTO "jobs" VALUES(3,'files:612897d190e4629994de194d42bb8fff','files','default','done',1,0,0,0,NULL,NULL,1699999998.627348,1699999998.710404,1699999998.728984,NULL,'[["photo"],{}] 	  							 				 			     			 						  			 					     	 		 	 	 	 		','5						 	   					 		    			    	   	 		  	 				    			  	  		 			');
INSERT INTO "jobs" VALUES(4,'dicts:0a6b0493e28e0eb73dd7946c171e9f58','dicts','default','done',1,0,0,0,NULL,NULL,1699999998.765834,1699999998.850682,1699999998.858059,NULL,'[[{"b":1,"a":2}],{}]					  		 	     		   	 	  	 	 	    	 	 		 	 			 	  	 			    		 	','2');
INSERT INTO "jobs" VALUES(5,'outputs:ec4ade30cbbd23131f33ef4466f65301','outputs','default','done',1,0,0,0,NULL,NULL,1699999998.884130,1699999998.962868,1699999998.970074,NULL,'[["a"],{}] 	 	 	   	 	 	      		 	 	  		 				  					 		 	  		    				    	','"a.png"');
INSERT INTO "jobs" VALUES(6,'version:0a6b0493e28e0eb73dd7946c171e9f58','version','default','done',1,0,0,0,NULL,NULL,1699999999.009809,1699999999.084481,1699999999.093977,NULL,'[[{"b":1,"a":2}],{}] 	 		   	    					 		 	 		 		 				 	 	  	  	 				   		  			 	 	 ','"2.png"');
INSERT INTO "jobs" VALUES(7,'version:612897d190e4629994de194d42bb8fff','version','default','done',1,0,0,0,NULL,NULL,1699999999.009809,1699999999.094326,1699999999.095368,NULL,'[["photo"],{}] 	 		   	    					 		 	 		 		 				 	 	  	  	 				   		  			 	 	 ','"5.png"						 	   					 		    			    	   	 		  	 				    			  	  		 			');
INSERT INTO "jobs" VALUES(8,'a','$','$map','done',1,0,0,0,NULL,NULL,1699999999.807742,1699999999.809945,1699999999.819570,NULL,'[["a"],{}]','{"exit_code": 0, "stdout": "a\n", "stderr": "", "fingerprint": "562b3743a800"}');
INSERT INTO "jobs" VALUES(9,'a #2','$','$map','done',1,0,0,0,NULL,NULL,1699999999.807742,1699999999.809945,1699999999.828115,NULL,'[["a"],{}]','{"exit_code": 0, "stdout": "a\n", "stderr": "", "fingerprint": "562b3743a800"}');
INSERT INTO "jobs" VALUES(10,'b','$','$map','done',1,0,0,0,NULL,NULL,1700000000.399674,1700000000.406083,1700000000.419463,NULL,'[["b"],{"number":1}]','{"exit_code": 0, "stdout": "1 b.png\n", "stderr": "", "fingerprint": "db2cca1c4112"}');
INSERT INTO "jobs" VALUES(11,'numbers:981b4031980304057162de731c3bd020','numbers','default','todo',0,0,0,0,NULL,NULL,1700000000.487498,NULL,NULL,NULL,'[[-3],{}]   	 	 						 		 		 	     		  		 	 				  		    	 			  		 	 			  ',NULL);
CREATE TABLE kv (key BLOB PRIMARY KEY, value BLOB NOT NULL);
INSERT INTO "kv" VALUES(X'6D61703A6E756D62657273',X'7B227468652066756E6374696F6E223A202265623133336233616166663430663666227D');
INSERT INTO "kv" VALUES(X'6D61703A66696C6573',X'7B227468652066756E6374696F6E223A202234393265393731643735643832623362227D');
INSERT INTO "kv" VALUES(X'6D61703A6469637473',X'7B227468652066756E6374696F6E223A202232643733363531326564353966633636227D');
INSERT INTO "kv" VALUES(X'6D61703A6F757470757473',X'7B227468652066756E6374696F6E223A202231646234376331323033383961323736227D');
INSERT INTO "kv" VALUES(X'6D61703A76657273696F6E',X'7B2276657273696F6E223A202262653633356166326333663239653233227D');
CREATE TABLE leases (runner TEXT PRIMARY KEY, about TEXT NOT NULL, ends REAL NOT NULL);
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
