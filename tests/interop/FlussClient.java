import java.io.*;
import java.math.*;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.*;
import java.util.stream.*;
import org.apache.fluss.client.*;
import org.apache.fluss.client.admin.*;
import org.apache.fluss.client.lookup.*;
import org.apache.fluss.client.metadata.*;
import org.apache.fluss.client.table.Table;
import org.apache.fluss.client.table.scanner.*;
import org.apache.fluss.client.table.scanner.batch.*;
import org.apache.fluss.client.table.scanner.log.*;
import org.apache.fluss.client.table.writer.*;
import org.apache.fluss.config.Configuration;
import org.apache.fluss.metadata.*;
import org.apache.fluss.predicate.PredicateBuilder;
import org.apache.fluss.row.*;
import org.apache.fluss.rpc.protocol.MergeMode;
import org.apache.fluss.shaded.jackson2.com.fasterxml.jackson.databind.*;
import org.apache.fluss.types.*;

/**
 * Makes calls on Fluss's Java client for fluss_java.py. A request is a line of JSON with the
 * `client`'s options, a `verb` and its arguments. The answer is a line with `value` or `error`.
 */
public class FlussClient {
  static final ObjectMapper JSON = new ObjectMapper();
  static final Duration POLL = Duration.ofMillis(50);
  static final Map<JsonNode, Connection> CONNECTIONS = new ConcurrentHashMap<>();

  public static void main(String[] arguments) throws Exception {
    var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    var output = new PrintStream(System.out, true, StandardCharsets.UTF_8);
    ExecutorService threads = Executors.newCachedThreadPool();
    for (String line; (line = input.readLine()) != null; ) {
      JsonNode request = JSON.readTree(line);
      Future<Object> call = threads.submit(() -> new FlussClient(request).call());
      Map<String, Object> answer = new HashMap<>();
      try {
        answer.put("value", call.get(60, TimeUnit.SECONDS)); // the client retries for ever
      } catch (ExecutionException | TimeoutException error) {
        call.cancel(true);
        answer.put("error", causes(error));
      }
      output.println(JSON.writeValueAsString(answer));
    }
    System.exit(0);
  }

  static String causes(Throwable error) {
    return Stream.iterate(error, Objects::nonNull, Throwable::getCause)
        .filter(cause -> !(cause instanceof ExecutionException))
        .map(cause -> cause.getClass().getSimpleName() + ": " + cause.getMessage())
        .collect(Collectors.joining("\n"));
  }

  final JsonNode request;
  final Connection connection;
  final Admin admin;
  final String database;
  final TablePath path;

  FlussClient(JsonNode request) {
    this.request = request;
    connection =
        CONNECTIONS.computeIfAbsent(
            request.get("client"),
            options -> ConnectionFactory.createConnection(Configuration.fromMap(map(options))));
    admin = connection.getAdmin();
    database = text("database");
    path = TablePath.of(database, text("table"));
  }

  Object call() throws Exception {
    boolean lenient = flag("lenient");
    return switch (text("verb")) {
      case "close" -> close();
      case "create_database" -> admin.createDatabase(database, databaseDescriptor(), lenient).get();
      case "alter_database" -> admin.alterDatabase(database, databaseChanges(), lenient).get();
      case "drop_database" -> admin.dropDatabase(database, lenient, flag("cascade")).get();
      case "database_exists" -> admin.databaseExists(database).get();
      case "describe_database" ->
          JSON.readTree(
              admin.getDatabaseInfo(database).get().getDatabaseDescriptor().toJsonBytes());
      case "databases" -> admin.listDatabases().get();
      case "table_counts" ->
          admin.listDatabaseSummaries().get().stream()
              .collect(
                  Collectors.toMap(
                      DatabaseSummary::getDatabaseName, DatabaseSummary::getTableCount));
      case "create_table" -> admin.createTable(path, tableDescriptor(), lenient).get();
      case "alter_table" -> admin.alterTable(path, tableChanges(), lenient).get();
      case "drop_table" -> admin.dropTable(path, lenient).get();
      case "table_exists" -> admin.tableExists(path).get();
      case "tables" -> admin.listTables(database).get();
      case "describe" ->
          JSON.readTree(admin.getTableInfo(path).get().toTableDescriptor().toJsonBytes());
      case "columns" ->
          admin.getTableSchema(path, number("schema")).get().getSchema().getColumns().stream()
              .map(column -> column.getName() + " " + column.getDataType())
              .toList();
      case "create_partition" -> admin.createPartition(path, spec(), lenient).get();
      case "drop_partition" -> admin.dropPartition(path, spec(), lenient).get();
      case "partitions" ->
          (request.has("spec")
                  ? admin.listPartitionInfos(path, spec())
                  : admin.listPartitionInfos(path))
              .get().stream().map(PartitionInfo::getPartitionName).sorted().toList();
      case "count" -> admin.getTableStats(path).get().getRowCount();
      case "offsets" -> eachBucket(bucket -> offset(bucket, request.get("at")));
      case "register_offsets" -> admin.registerProducerOffsets(text("producer"), ends()).get();
      case "producer_offsets" -> producerOffsets();
      case "delete_offsets" -> admin.deleteProducerOffsets(text("producer")).get();
      case "snapshots" -> eachBucket(this::latestSnapshot);
      case "snapshot_files" -> eachBucket(this::snapshotFiles);
      case "lease" -> admin.createKvSnapshotLease("lease", 1000).acquireSnapshots(ends()).get();
      case "lake_offsets" -> {
        var offsets = admin.getReadableLakeSnapshot(path).get().getTableBucketsOffset();
        yield eachBucket(bucket -> offsets.get(bucket.id));
      }
      default -> {
        try (Table table = connection.getTable(path)) {
          yield call(table);
        }
      }
    };
  }

  Object call(Table table) throws Exception {
    Scan scan = table.newScan();
    RowType type = table.getTableInfo().getRowType();
    if (request.has("columns")) {
      scan = scan.project(texts("columns"));
    }
    if (request.has("limit")) {
      scan = scan.limit(number("limit"));
    }
    if (request.has("first_above")) {
      scan = scan.filter(new PredicateBuilder(type).greaterThan(0, number("first_above")));
    }
    Scan wanted = scan;
    RowType shown = request.has("columns") ? type.project(texts("columns")) : type;
    return switch (text("verb")) {
      case "append" -> append(table, type);
      case "write" -> write(table, type);
      case "lookup" -> lookup(table, type);
      case "log" -> log(scan, shown);
      case "scan" -> rows(scan.createBatchScanner(), shown);
      case "scan_buckets" -> eachBucket(b -> rows(wanted.createBatchScanner(b.id), shown));
      case "scan_snapshots" ->
          eachBucket(b -> rows(wanted.createBatchScanner(b.id, snapshot(b, 0)), shown));
      case "scan_snapshots_and_log" -> eachBucket(b -> rows(snapshotAndLog(table, b), type));
      default -> throw new IllegalArgumentException(text("verb"));
    };
  }

  Object close() throws Exception {
    CONNECTIONS.remove(request.get("client")).close();
    return null;
  }

  // Definitions

  DatabaseDescriptor databaseDescriptor() {
    var builder = DatabaseDescriptor.builder().customProperties(map(request.path("options")));
    return builder.comment(request.path("comment").textValue()).build();
  }

  List<DatabaseChange> databaseChanges() {
    List<DatabaseChange> changes = new ArrayList<>();
    map(request.path("set")).forEach((name, value) -> changes.add(DatabaseChange.set(name, value)));
    texts("reset").forEach(name -> changes.add(DatabaseChange.reset(name)));
    return changes;
  }

  TableDescriptor tableDescriptor() {
    Schema.Builder schema = Schema.newBuilder();
    map(request.get("columns"))
        .forEach(
            (name, type) -> {
              JsonNode function = request.path("functions").path(name);
              if (function.isMissingNode()) {
                schema.column(name, DataTypeParser.parse(type));
              } else {
                var kind = AggFunctionType.fromString(function.get(0).asText());
                var aggregate = AggFunctions.of(kind, map(function.path(1)));
                schema.column(name, DataTypeParser.parse(type), aggregate);
              }
            });
    if (request.has("key")) {
      schema.primaryKey(texts("key"));
    }
    texts("auto_increment").forEach(schema::enableAutoIncrement);
    return TableDescriptor.builder()
        .schema(schema.build())
        .partitionedBy(texts("partition_key"))
        .distributedBy(request.has("buckets") ? number("buckets") : null, texts("bucket_key"))
        .properties(map(request.path("options")))
        .customProperties(map(request.path("custom")))
        .comment(request.path("comment").textValue())
        .build();
  }

  List<TableChange> tableChanges() {
    List<TableChange> changes = new ArrayList<>();
    var last = TableChange.ColumnPosition.last();
    for (var column : map(request.path("add")).entrySet()) {
      DataType type = DataTypeParser.parse(column.getValue());
      changes.add(TableChange.addColumn(column.getKey(), type, null, last));
    }
    map(request.path("set")).forEach((name, value) -> changes.add(TableChange.set(name, value)));
    texts("reset").forEach(name -> changes.add(TableChange.reset(name)));
    texts("drop").forEach(name -> changes.add(TableChange.dropColumn(name)));
    return changes;
  }

  PartitionSpec spec() {
    return new PartitionSpec(map(request.get("spec")));
  }

  // Buckets and offsets

  /** Named "2", or in a partition "eu/2". */
  record Bucket(String partition, TableBucket id) {
    String name() {
      return (partition == null ? "" : partition + "/") + id.getBucket();
    }
  }

  interface BucketCall {
    Object on(Bucket bucket) throws Exception;
  }

  List<Bucket> buckets() throws Exception {
    TableInfo info = admin.getTableInfo(path).get();
    Map<String, Long> partitions = new HashMap<>();
    if (info.isPartitioned()) {
      for (PartitionInfo partition : admin.listPartitionInfos(path).get()) {
        partitions.put(partition.getPartitionName(), partition.getPartitionId());
      }
    } else {
      partitions.put(null, null);
    }
    List<Bucket> buckets = new ArrayList<>();
    for (int n : IntStream.range(0, info.getNumBuckets()).toArray()) {
      partitions.forEach(
          (name, id) -> buckets.add(new Bucket(name, new TableBucket(info.getTableId(), id, n))));
    }
    return buckets;
  }

  Map<String, Object> eachBucket(BucketCall call) throws Exception {
    Map<String, Object> answers = new TreeMap<>();
    for (Bucket bucket : buckets()) {
      answers.put(bucket.name(), call.on(bucket));
    }
    return answers;
  }

  long offset(Bucket bucket, JsonNode at) throws Exception {
    if (at.isNumber()) {
      return offset(bucket, new OffsetSpec.TimestampSpec(at.asLong()));
    }
    return at.asText().equals("earliest") ? earliest(bucket) : end(bucket);
  }

  long earliest(Bucket bucket) throws Exception {
    return offset(bucket, new OffsetSpec.EarliestSpec());
  }

  long end(Bucket bucket) throws Exception {
    return offset(bucket, new OffsetSpec.LatestSpec());
  }

  long offset(Bucket bucket, OffsetSpec spec) throws Exception {
    int n = bucket.id.getBucket();
    ListOffsetsResult result =
        bucket.partition == null
            ? admin.listOffsets(path, List.of(n), spec)
            : admin.listOffsets(path, bucket.partition, List.of(n), spec);
    return result.bucketResult(n).get();
  }

  Map<TableBucket, Long> ends() throws Exception {
    Map<TableBucket, Long> ends = new HashMap<>();
    for (Bucket bucket : buckets()) {
      ends.put(bucket.id, end(bucket));
    }
    return ends;
  }

  Object producerOffsets() throws Exception {
    ProducerOffsetsResult result = admin.getProducerOffsets(text("producer")).get();
    return result == null
        ? null
        : eachBucket(b -> result.getTableOffsets().get(b.id.getTableId()).get(b.id));
  }

  // Snapshots. A request names them as `snapshots` has answered: each bucket's id and offset.

  Object latestSnapshot(Bucket bucket) throws Exception {
    KvSnapshots all =
        (bucket.partition == null
                ? admin.getLatestKvSnapshots(path)
                : admin.getLatestKvSnapshots(path, bucket.partition))
            .get();
    int n = bucket.id.getBucket();
    OptionalLong id = all.getSnapshotId(n);
    return id.isEmpty() ? null : List.of(id.getAsLong(), all.getLogOffset(n).getAsLong());
  }

  long snapshot(Bucket bucket, int part) {
    long absent = part == 0 ? -1 : LogScanner.EARLIEST_OFFSET;
    return request.get("snapshots").get(bucket.name()).path(part).asLong(absent);
  }

  Object snapshotFiles(Bucket bucket) throws Exception {
    KvSnapshotMetadata metadata = admin.getKvSnapshotMetadata(bucket.id, snapshot(bucket, 0)).get();
    return metadata.getSnapshotFiles().stream().map(file -> file.getPath().toString()).toList();
  }

  /** What the connectors use for a batch read. */
  BatchScanner snapshotAndLog(Table table, Bucket bucket) throws Exception {
    return new KvSnapshotAndLogBatchScanner(
        table, bucket.id, snapshot(bucket, 0), snapshot(bucket, 1), end(bucket), null);
  }

  // Rows

  Object append(Table table, RowType type) throws Exception {
    AppendWriter writer = table.newAppend().createWriter();
    List<CompletableFuture<?>> results = new ArrayList<>();
    for (JsonNode row : request.get("rows")) {
      results.add(writer.append((InternalRow) read(row, type)));
    }
    writer.flush();
    return CompletableFuture.allOf(results.toArray(CompletableFuture[]::new)).get();
  }

  /** Each change is "upsert" or "delete" and a row. Gives the log's end after each. */
  Object write(Table table, RowType type) throws Exception {
    Upsert upsert = table.newUpsert();
    if (request.has("targets")) {
      upsert = upsert.partialUpdate(texts("targets").toArray(String[]::new));
    }
    MergeMode mode = flag("overwrite") ? MergeMode.OVERWRITE : MergeMode.DEFAULT;
    UpsertWriter writer = upsert.mergeMode(mode).createWriter();
    List<CompletableFuture<Long>> ends = new ArrayList<>();
    for (JsonNode change : request.get("changes")) {
      InternalRow row = (InternalRow) read(change.get(1), type);
      ends.add(
          change.get(0).asText().equals("delete")
              ? writer.delete(row).thenApply(DeleteResult::getLogEndOffset)
              : writer.upsert(row).thenApply(UpsertResult::getLogEndOffset));
    }
    writer.flush();
    return ends.stream().map(CompletableFuture::join).toList();
  }

  Object lookup(Table table, RowType type) {
    List<String> by = request.has("by") ? texts("by") : table.getTableInfo().getPrimaryKeys();
    Lookup lookup = request.has("by") ? table.newLookup().lookupBy(by) : table.newLookup();
    lookup = flag("insert") ? lookup.enableInsertIfNotExists() : lookup;
    Lookuper lookuper = lookup.createLookuper();
    List<CompletableFuture<LookupResult>> results = new ArrayList<>();
    for (JsonNode key : request.get("keys")) {
      results.add(lookuper.lookup((InternalRow) read(key, type.project(by))));
    }
    return results.stream()
        .map(result -> result.join().getRowList().stream().map(row -> shown(row, type)).toList())
        .toList();
  }

  /** Each bucket's offsets, times, change types and rows, from `start` to its present end. */
  Object log(Scan scan, RowType type) throws Exception {
    Map<TableBucket, List<Object>> records = new HashMap<>();
    Map<TableBucket, Long> unread = new HashMap<>();
    try (LogScanner scanner = scan.createLogScanner()) {
      for (Bucket bucket : buckets()) {
        records.put(bucket.id, new ArrayList<>());
        long start = request.path("start").path(bucket.name()).asLong(LogScanner.EARLIEST_OFFSET);
        long end = end(bucket);
        if (end == (start < 0 ? earliest(bucket) : start)) {
          continue;
        }
        unread.put(bucket.id, end);
        if (bucket.partition == null) {
          scanner.subscribe(bucket.id.getBucket(), start);
        } else {
          scanner.subscribe(bucket.id.getPartitionId(), bucket.id.getBucket(), start);
        }
      }
      while (!unread.isEmpty()) {
        ScanRecords polled = scanner.poll(POLL);
        for (TableBucket bucket : records.keySet()) {
          for (ScanRecord each : polled.records(bucket)) {
            String change = each.getChangeType().shortString();
            Object row = shown(each.getRow(), type);
            records.get(bucket).add(List.of(each.logOffset(), each.timestamp(), change, row));
          }
          Long reached = polled.consumedUpToOffset(bucket);
          if (reached != null && reached >= unread.getOrDefault(bucket, 0L)) {
            unread.remove(bucket);
          }
        }
      }
    }
    return eachBucket(bucket -> records.get(bucket.id));
  }

  static List<Object> rows(BatchScanner scanner, RowType type) throws IOException {
    List<Object> rows = new ArrayList<>();
    try (scanner) {
      for (var batch = scanner.pollBatch(POLL); batch != null; batch = scanner.pollBatch(POLL)) {
        batch.forEachRemaining(row -> rows.add(shown(row, type)));
        batch.close();
      }
    }
    return rows;
  }

  // Values, in the form that fluss_java.py describes

  static final BigInteger MILLION = BigInteger.valueOf(1_000_000);

  static Object read(JsonNode value, DataType type) {
    if (value.isNull()) {
      return null;
    }
    List<DataType> parts = type.getChildren();
    return switch (type.getTypeRoot()) {
      case BOOLEAN -> value.asBoolean();
      case TINYINT -> (byte) value.asInt();
      case SMALLINT -> (short) value.asInt();
      case INTEGER, DATE, TIME_WITHOUT_TIME_ZONE -> value.asInt();
      case BIGINT -> value.asLong();
      case FLOAT -> (float) value.asDouble();
      case DOUBLE -> value.asDouble();
      case CHAR, STRING -> BinaryString.fromString(value.asText());
      case BINARY, BYTES -> HexFormat.of().parseHex(value.asText());
      case DECIMAL -> {
        DecimalType decimal = (DecimalType) type;
        BigDecimal number = new BigDecimal(value.asText());
        yield Decimal.fromBigDecimal(number, decimal.getPrecision(), decimal.getScale());
      }
      case TIMESTAMP_WITHOUT_TIME_ZONE, TIMESTAMP_WITH_LOCAL_TIME_ZONE -> {
        BigInteger nanos = value.bigIntegerValue().mod(MILLION);
        long millis = value.bigIntegerValue().subtract(nanos).divide(MILLION).longValueExact();
        yield type instanceof TimestampType
            ? TimestampNtz.fromMillis(millis, nanos.intValue())
            : TimestampLtz.fromEpochMillis(millis, nanos.intValue());
      }
      case ARRAY -> new GenericArray(items(value).map(item -> read(item, parts.get(0))).toArray());
      case MAP -> {
        Map<Object, Object> map = new LinkedHashMap<>();
        value.forEach(e -> map.put(read(e.get(0), parts.get(0)), read(e.get(1), parts.get(1))));
        yield new GenericMap(map);
      }
      case ROW ->
          GenericRow.of(
              IntStream.range(0, parts.size())
                  .mapToObj(n -> read(value.get(n), parts.get(n)))
                  .toArray());
      default -> throw new IllegalArgumentException(type.toString());
    };
  }

  static Object shown(Object value, DataType type) {
    List<DataType> parts = type.getChildren();
    if (value instanceof InternalRow row) {
      InternalRow.FieldGetter[] getters = InternalRow.createFieldGetters((RowType) type);
      return IntStream.range(0, parts.size())
          .mapToObj(n -> shown(getters[n].getFieldOrNull(row), parts.get(n)))
          .toList();
    } else if (value instanceof InternalArray array) {
      return elements(array, parts.get(0));
    } else if (value instanceof InternalMap map) {
      List<Object> keys = elements(map.keyArray(), parts.get(0));
      List<Object> values = elements(map.valueArray(), parts.get(1));
      return IntStream.range(0, map.size())
          .mapToObj(n -> Arrays.asList(keys.get(n), values.get(n)))
          .toList();
    } else if (value instanceof TimestampNtz time) {
      return nanos(time.getMillisecond(), time.getNanoOfMillisecond());
    } else if (value instanceof TimestampLtz time) {
      return nanos(time.getEpochMillisecond(), time.getNanoOfMillisecond());
    } else if (value instanceof Decimal decimal) {
      return decimal.toBigDecimal().toPlainString();
    } else if (value instanceof byte[] bytes) {
      return HexFormat.of().formatHex(bytes);
    } else if (value instanceof Float number) {
      return number.doubleValue();
    }
    return value instanceof BinaryString ? value.toString() : value;
  }

  static List<Object> elements(InternalArray array, DataType type) {
    InternalArray.ElementGetter getter = InternalArray.createElementGetter(type);
    return IntStream.range(0, array.size())
        .mapToObj(n -> shown(getter.getElementOrNull(array, n), type))
        .toList();
  }

  static BigInteger nanos(long millis, int rest) {
    return BigInteger.valueOf(millis).multiply(MILLION).add(BigInteger.valueOf(rest));
  }

  // Arguments

  String text(String name) {
    return request.path(name).asText();
  }

  int number(String name) {
    return request.get(name).asInt();
  }

  boolean flag(String name) {
    return request.path(name).asBoolean();
  }

  List<String> texts(String name) {
    return items(request.path(name)).map(JsonNode::asText).toList();
  }

  static Stream<JsonNode> items(JsonNode list) {
    return StreamSupport.stream(list.spliterator(), false);
  }

  static Map<String, String> map(JsonNode object) {
    Map<String, String> map = new LinkedHashMap<>();
    object.fields().forEachRemaining(field -> map.put(field.getKey(), field.getValue().asText()));
    return map;
  }
}
