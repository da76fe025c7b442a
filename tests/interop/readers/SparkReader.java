import static java.nio.charset.StandardCharsets.UTF_8;
import static java.time.ZoneOffset.UTC;
import static org.apache.spark.sql.functions.col;
import static org.apache.spark.sql.functions.lit;
import static scala.jdk.javaapi.CollectionConverters.asJava;

import com.fasterxml.jackson.core.json.JsonReadFeature;
import com.fasterxml.jackson.core.json.JsonWriteFeature;
import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.json.JsonMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.math.BigDecimal;
import java.time.Instant;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.util.ArrayList;
import java.util.HexFormat;
import java.util.List;
import java.util.Map;
import org.apache.logging.log4j.Level;
import org.apache.logging.log4j.core.config.Configurator;
import org.apache.spark.api.java.function.VoidFunction2;
import org.apache.spark.sql.Dataset;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;
import org.apache.spark.sql.streaming.Trigger;
import org.apache.spark.sql.types.DataType;

/**
 * Spark as a reader of both formats. protocol.py describes the requests and the form of values.
 * It also takes {"settings": {name: value}, "sql": statement}.
 */
public class SparkReader {
    static SparkSession spark;

    public static void main(String[] arguments) throws Exception {
        var json = JsonMapper.builder()
                .enable(JsonReadFeature.ALLOW_NON_NUMERIC_NUMBERS)
                .disable(JsonWriteFeature.WRITE_NAN_AS_STRINGS)
                .build();
        var in = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        var out = new PrintStream(System.out, true, UTF_8);
        System.setOut(System.err); // only answers may reach the pipe
        Configurator.setRootLevel(Level.ERROR);
        spark = SparkSession.builder().getOrCreate();
        for (String line; (line = in.readLine()) != null; ) {
            out.println(json.writeValueAsString(answer(json.readTree(line))));
        }
        System.exit(0); // the connectors leave thread pools running
    }

    static Map<String, Object> answer(JsonNode request) {
        try {
            return Map.of("rows", request.has("sql") ? run(request)
                    : request.has("stream") ? stream(request) : scan(request));
        } catch (Exception error) {
            var trace = new StringWriter();
            error.printStackTrace(new PrintWriter(trace));
            return Map.of("error", trace.toString());
        }
    }

    static List<Object> run(JsonNode request) {
        var session = spark.newSession(); // so that no catalog is left from an earlier statement
        for (var setting : request.get("settings").properties()) {
            session.conf().set(setting.getKey(), setting.getValue().asText());
        }
        return rows(session.sql(request.get("sql").asText()));
    }

    static List<Object> scan(JsonNode request) {
        var location = request.get("table").asText();
        var format = location.endsWith(".metadata.json") ? "iceberg" : "paimon";
        var table = spark.read().format(format).load(location);
        for (var condition : request.get("where")) {
            var name = condition.get("column").asText();
            var value = literal(condition.get("value"), table.schema().apply(name).dataType());
            table = table.where(col("`" + name + "`").equalTo(lit(value)));
        }
        return rows(table);
    }

    static List<Object> stream(JsonNode request) throws Exception {
        var changes = new ArrayList<Object>();
        VoidFunction2<Dataset<Row>, Long> collect = (batch, number) -> {
            for (var row : batch.collectAsList()) {
                var fields = (List<?>) plain(row);
                changes.add(List.of(fields.get(0), fields.subList(1, fields.size())));
            }
        };
        spark.readStream().format("paimon")
                .option("read.changelog", true)
                .option("scan.snapshot-id", request.get("stream").asLong())
                .load(request.get("table").asText())
                .writeStream().foreachBatch(collect).trigger(Trigger.AvailableNow())
                .start().awaitTermination();
        return changes;
    }

    static List<Object> rows(Dataset<Row> table) {
        return table.collectAsList().stream().map(SparkReader::plain).toList();
    }

    static Object plain(Object value) {
        if (value instanceof Row row) {
            return plain(row.toSeq());
        } else if (value instanceof scala.collection.Iterable<?> elements) {
            var list = new ArrayList<Object>();
            asJava(elements).forEach(element -> list.add(plain(element)));
            return list;
        } else if (value instanceof scala.Tuple2<?, ?> entry) {
            return plain(Row.fromTuple(entry));
        } else if (value instanceof byte[] bytes) {
            return HexFormat.of().formatHex(bytes);
        } else if (value instanceof Float number) {
            return number.doubleValue();
        } else if (value instanceof BigDecimal decimal) {
            return decimal.toPlainString();
        } else if (value instanceof LocalDate date) {
            return date.toEpochDay();
        } else if (value instanceof LocalDateTime time) {
            return plain(time.toInstant(UTC));
        } else if (value instanceof Instant instant) {
            return instant.getEpochSecond() * 1_000_000_000 + instant.getNano();
        }
        return value;
    }

    static Object literal(JsonNode value, DataType type) {
        return switch (type.typeName().split("\\(")[0]) {
            case "boolean" -> value.booleanValue();
            case "byte" -> (byte) value.intValue();
            case "short" -> value.shortValue();
            case "integer" -> value.intValue();
            case "long" -> value.longValue();
            case "float" -> value.floatValue();
            case "double" -> value.doubleValue();
            case "decimal" -> new BigDecimal(value.asText());
            case "binary" -> HexFormat.of().parseHex(value.asText());
            case "date" -> LocalDate.ofEpochDay(value.longValue());
            case "timestamp" -> Instant.EPOCH.plusNanos(value.longValue());
            case "timestamp_ntz" ->
                    LocalDateTime.ofInstant(Instant.EPOCH.plusNanos(value.longValue()), UTC);
            default -> value.asText();
        };
    }
}
