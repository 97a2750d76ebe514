-- Names the tables in the folder $TABLES for Spark.
create temporary view calls using parquet options (path '${env:TABLES}/calls');
create temporary view histograms using parquet options (path '${env:TABLES}/histograms');
create temporary view stalls using parquet options (path '${env:TABLES}/stalls');
create temporary view slow_requests using parquet options (path '${env:TABLES}/slow_requests');
