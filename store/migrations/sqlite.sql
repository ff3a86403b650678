CREATE TABLE counterfoil_version (
    version_num VARCHAR(32) NOT NULL, 
    CONSTRAINT counterfoil_version_pkc PRIMARY KEY (version_num)
);

-- Running upgrade  -> 0001

CREATE TABLE counterfoil_store (
    id TEXT NOT NULL, 
    PRIMARY KEY (id)
)
 WITHOUT ROWID;

CREATE TABLE counterfoil_streams (
    id INTEGER NOT NULL PRIMARY KEY AUTOINCREMENT, 
    name TEXT NOT NULL, 
    kind TEXT NOT NULL, 
    seq BIGINT NOT NULL, 
    hash BLOB NOT NULL, 
    seal BLOB, 
    state TEXT, 
    created_at DOUBLE NOT NULL, 
    updated_at DOUBLE NOT NULL
);

CREATE UNIQUE INDEX counterfoil_streams_by_name ON counterfoil_streams (name);

CREATE INDEX counterfoil_streams_by_time ON counterfoil_streams (created_at, id);

CREATE INDEX counterfoil_streams_by_kind ON counterfoil_streams (kind, created_at, id);

CREATE INDEX counterfoil_streams_by_state ON counterfoil_streams (state, created_at, id);

CREATE TABLE counterfoil_events (
    stream BIGINT NOT NULL, 
    seq BIGINT NOT NULL, 
    body BLOB NOT NULL, 
    hash BLOB NOT NULL, 
    PRIMARY KEY (stream, seq)
);

CREATE TABLE counterfoil_event_labels (
    stream BIGINT NOT NULL, 
    seq BIGINT NOT NULL, 
    digest BLOB NOT NULL, 
    at DOUBLE NOT NULL, 
    PRIMARY KEY (stream, seq, digest)
)
 WITHOUT ROWID;

CREATE INDEX counterfoil_event_labels_by_digest ON counterfoil_event_labels (digest, at, stream, seq);

CREATE TABLE counterfoil_stream_labels (
    stream BIGINT NOT NULL, 
    digest BLOB NOT NULL, 
    at DOUBLE NOT NULL, 
    PRIMARY KEY (stream, digest)
)
 WITHOUT ROWID;

CREATE INDEX counterfoil_stream_labels_by_digest ON counterfoil_stream_labels (digest, at, stream);

INSERT INTO counterfoil_version (version_num) VALUES ('0001') RETURNING version_num;

