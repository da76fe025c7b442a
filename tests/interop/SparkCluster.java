import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MINUTES;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Executors;
import java.util.stream.IntStream;
import org.apache.commons.lang3.exception.ExceptionUtils;
import org.apache.spark.sql.Row;
import org.apache.spark.sql.SparkSession;

/**
 * Spark, which takes a request a line: {"sql": statement} gives its rows, and {"stream": table,
 * "into": view} keeps a view filled from the table's log.
 */
public class SparkCluster {
    static SparkSession spark;

    public static void main(String[] arguments) throws Exception {
        var json = new ObjectMapper();
        var in = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        var out = new PrintStream(System.out, true, UTF_8);
        System.setOut(System.err); // only answers may reach the pipe
        spark = SparkSession.builder().getOrCreate();
        var worker = Executors.newSingleThreadExecutor();
        for (String line; (line = in.readLine()) != null; ) {
            var request = json.readTree(line);
            Map<String, Object> answer;
            try {
                answer = Map.of("rows", worker.submit(() -> answer(request)).get(3, MINUTES));
            } catch (Exception error) {
                answer = Map.of("error", ExceptionUtils.getStackTrace(error));
            }
            out.println(json.writeValueAsString(answer));
        }
        spark.stop(); // which ends the executors
        System.exit(0);
    }

    static List<?> answer(JsonNode request) throws Exception {
        if (spark.streams().active().length == 0) {
            spark.streams().awaitAnyTermination(1); // throws what failed a stream
        }
        if (request.has("sql")) {
            var rows = spark.sql(request.get("sql").asText()).collectAsList();
            return rows.stream().map(SparkCluster::values).toList();
        }
        spark.readStream().option("scan.startup.mode", "earliest")
                .table(request.get("stream").asText())
                .writeStream().format("memory").queryName(request.get("into").asText()).start();
        return List.of();
    }

    static List<Object> values(Row row) {
        return IntStream.range(0, row.size()).mapToObj(row::get).toList();
    }
}
