import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.*;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import org.apache.paimon.catalog.*;
import org.apache.paimon.data.*;
import org.apache.paimon.disk.IOManager;
import org.apache.paimon.fs.Path;
import org.apache.paimon.fs.local.LocalFileIO;
import org.apache.paimon.schema.Schema;
import org.apache.paimon.shade.jackson2.com.fasterxml.jackson.databind.*;
import org.apache.paimon.table.FileStoreTable;
import org.apache.paimon.types.*;

/** Writes with Java Paimon's own API, without Flink. jvm.py describes requests and records. */
public class PaimonWriter {
  static final int LABEL_LENGTH = 10;

  static FileStoreTable table;

  public static void main(String[] arguments) throws Exception {
    var input = new BufferedReader(new InputStreamReader(System.in, UTF_8));
    try {
      for (String line; (line = input.readLine()) != null; System.out.println("done")) {
        JsonNode request = new ObjectMapper().readTree(line);
        String file = request.path("file").asText();
        switch (request.get("verb").asText()) {
          case "create" -> create(request);
          case "write" -> write(file, request.get("rows_per_commit").asInt());
          case "read" -> read(file);
          default -> throw new IllegalArgumentException(line);
        }
      }
    } catch (Throwable error) {
      error.printStackTrace();
    }
    System.exit(0); // Paimon leaves thread pools running
  }

  static void create(JsonNode request) throws Exception {
    var schema = Schema.newBuilder().primaryKey("id");
    JsonNode columns = request.get("columns"), options = request.get("options");
    columns.fieldNames().forEachRemaining(
        name -> schema.column(name, DataTypeJsonParser.parseDataType(columns.get(name))));
    options.fieldNames().forEachRemaining(name -> schema.option(name, options.get(name).asText()));
    var warehouse = new Path(request.get("warehouse").asText());
    var catalog = new FileSystemCatalog(LocalFileIO.create(), warehouse);
    var name = Identifier.create("default", "t");
    catalog.createDatabase(name.getDatabaseName(), true);
    catalog.createTable(name, schema.build(), false);
    table = (FileStoreTable) catalog.getTable(name);
  }

  static void write(String file, int rowsPerCommit) throws Exception {
    ByteBuffer records;
    try (var channel = FileChannel.open(java.nio.file.Path.of(file))) {
      records = channel.map(FileChannel.MapMode.READ_ONLY, 0, channel.size());
    }
    DataType[] types = types();
    var row = new GenericRow(types.length);
    var builder = table.newStreamWriteBuilder();
    try (var spill = IOManager.create(System.getProperty("java.io.tmpdir"));
        var writer = builder.newWrite();
        var committer = builder.newCommit()) {
      writer.withIOManager(spill);
      for (long commit = 0; records.hasRemaining() || owesChangelog(); commit++) {
        for (int n = 0; n < rowsPerCommit && records.hasRemaining(); n++) {
          for (int field = 0; field < types.length; field++) {
            row.setField(field, next(records, types[field]));
          }
          writer.write(row);
        }
        boolean waits = !records.hasRemaining() && table.coreOptions().needLookup();
        committer.commit(commit, writer.prepareCommit(waits, commit));
      }
    }
  }

  /** The lookup changelog is written as files leave level 0. */
  static boolean owesChangelog() {
    return table.coreOptions().needLookup()
        && !table.store().newScan().withLevel(0).plan().files().isEmpty();
  }

  static void read(String file) throws Exception {
    DataType[] types = types();
    var builder = table.newReadBuilder();
    try (var rows = builder.newRead().createReader(builder.newScan().plan()).toCloseableIterator();
        var out = new DataOutputStream(new BufferedOutputStream(new FileOutputStream(file)))) {
      while (rows.hasNext()) {
        InternalRow row = rows.next();
        for (int field = 0; field < types.length; field++) {
          switch (types[field].getTypeRoot()) {
            case INTEGER -> out.writeInt(row.getInt(field));
            case BIGINT -> out.writeLong(row.getLong(field));
            case DOUBLE -> out.writeDouble(row.getDouble(field));
            default -> out.write(row.getString(field).toBytes());
          }
        }
      }
    }
  }

  static DataType[] types() {
    return table.rowType().getFieldTypes().toArray(DataType[]::new);
  }

  static Object next(ByteBuffer records, DataType type) {
    return switch (type.getTypeRoot()) {
      case INTEGER -> Integer.valueOf(records.getInt());
      case BIGINT -> Long.valueOf(records.getLong());
      case DOUBLE -> Double.valueOf(records.getDouble());
      default -> {
        var text = new byte[LABEL_LENGTH];
        records.get(text);
        yield BinaryString.fromBytes(text);
      }
    };
  }
}
