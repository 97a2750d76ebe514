-- Names the tables in the folder $TABLES for DuckDB.
create view calls as from read_parquet(getenv('TABLES') || '/calls/*.parquet');
create view histograms as from read_parquet(getenv('TABLES') || '/histograms/*.parquet');
create view stalls as from read_parquet(getenv('TABLES') || '/stalls/*.parquet');
create view slow_requests as from read_parquet(getenv('TABLES') || '/slow_requests/*.parquet');
