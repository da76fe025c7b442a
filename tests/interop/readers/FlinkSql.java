import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.concurrent.TimeUnit.MINUTES;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.math.BigDecimal;
import java.time.LocalDateTime;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Future;
import org.apache.flink.api.common.JobID;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.runtime.minicluster.MiniCluster;
import org.apache.flink.runtime.minicluster.MiniClusterConfiguration;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.JsonNode;
import org.apache.flink.shaded.jackson2.com.fasterxml.jackson.databind.ObjectMapper;
import org.apache.flink.table.api.TableEnvironment;
import org.apache.flink.types.Row;
import org.apache.flink.util.ExceptionUtils;
import org.apache.flink.util.StringUtils;

/**
 * A Flink cluster at parallelism 2 that takes a request a line. A row starts with its change kind.
 *
 * <pre>
 * {"do": "open", "session": name, "settings": {name: value}}
 * {"do": "run", "session": name, "sql": statement}    the rows, once it has ended
 * {"do": "start", "session": name, "sql": statement}  the job's id
 * {"do": "rows" | "checkpoint" | "cancel", "job": id}
 * {"do": "crash"}                                     replaces the task manager
 * </pre>
 */
public class FlinkSql {
    record Job(List<Object> rows, Future<?> end) {}

    static final ExecutorService threads = Executors.newCachedThreadPool();
    static final Map<String, TableEnvironment> sessions = new HashMap<>();
    static final Map<String, Job> jobs = new HashMap<>();
    static MiniCluster cluster;
    static int crashes;

    public static void main(String[] arguments) throws Exception {
        var json = new ObjectMapper();
        var in = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        var out = new PrintStream(System.out, true, UTF_8);
        System.setOut(System.err); // only answers may reach the pipe
        System.setProperty("java.io.tmpdir", System.getProperty("user.dir"));
        startCluster();
        var worker = Executors.newSingleThreadExecutor(); // the planner has thread-local state
        for (String line; (line = in.readLine()) != null; ) {
            var request = json.readTree(line);
            var work = worker.submit(() -> answer(request));
            Map<String, Object> answer;
            try {
                answer = Map.of("rows", work.get(3, MINUTES));
            } catch (Exception error) {
                work.cancel(true);
                answer = Map.of("error", ExceptionUtils.stringifyException(error));
            }
            out.println(json.writeValueAsString(answer));
        }
        System.exit(0); // the connector leaves thread pools running
    }

    static void startCluster() throws Exception {
        var settings = new Configuration();
        for (var part : List.of("jobmanager.bind-host", "taskmanager.bind-host", "taskmanager.host",
                "rest.bind-address", "rest.address")) {
            settings.setString(part, "127.0.0.1");
        }
        settings.setString("rest.bind-port", "0");
        settings.setString("taskmanager.memory.managed.size", "512m");
        settings.setString("taskmanager.memory.network.min", "256m");
        settings.setString("taskmanager.memory.network.max", "256m");
        settings.setString("classloader.check-leaked-classloader", "false");
        cluster = new MiniCluster(new MiniClusterConfiguration.Builder()
                .setConfiguration(settings).setNumSlotsPerTaskManager(4).build());
        cluster.start();
    }

    static Object answer(JsonNode request) throws Exception {
        var job = request.path("job").asText();
        var session = request.path("session").asText();
        var sql = request.path("sql").asText();
        switch (request.get("do").asText()) {
            case "open" -> sessions.put(session, open(request.get("settings")));
            case "run" -> {
                var rows = new ArrayList<Object>();
                var result = sessions.get(session).executeSql(sql);
                result.collect().forEachRemaining(row -> rows.add(plain(row)));
                return rows;
            }
            case "start" -> {
                var rows = new CopyOnWriteArrayList<Object>();
                var result = sessions.get(session).executeSql(sql);
                var end = threads.submit(
                        () -> result.collect().forEachRemaining(row -> rows.add(plain(row))));
                job = result.getJobClient().orElseThrow().getJobID().toHexString();
                jobs.put(job, new Job(rows, end));
                return job;
            }
            case "rows" -> {
                if (jobs.get(job).end().isDone()) {
                    jobs.get(job).end().get(); // throws what failed the job
                }
                return jobs.get(job).rows();
            }
            case "checkpoint" -> checkpoint(JobID.fromHexString(job));
            case "cancel" -> {
                cluster.cancelJob(JobID.fromHexString(job)).get();
                cluster.requestJobResult(JobID.fromHexString(job)).get();
            }
            case "crash" -> {
                cluster.terminateTaskManager(crashes++).get();
                cluster.startTaskManager();
            }
            default -> throw new IllegalArgumentException(request.toString());
        }
        return List.of();
    }

    /** It is declined until every task is running. */
    static void checkpoint(JobID job) throws Exception {
        while (cluster.triggerCheckpoint(job).exceptionally(declined -> null).get() == null) {
            Thread.sleep(100);
        }
    }

    static TableEnvironment open(JsonNode given) throws Exception {
        var settings = new Configuration();
        settings.setString("execution.target", "remote");
        settings.setString("rest.address", "127.0.0.1");
        settings.setString("rest.port", "" + cluster.getRestAddress().get().getPort());
        settings.setString("parallelism.default", "2");
        settings.setString("table.exec.resource.default-parallelism", "2");
        given.fields().forEachRemaining(
                setting -> settings.setString(setting.getKey(), setting.getValue().asText()));
        return TableEnvironment.create(settings);
    }

    static List<Object> plain(Row row) {
        var values = new ArrayList<Object>(List.of(row.getKind().shortString()));
        for (int at = 0; at < row.getArity(); at++) {
            values.add(plain(row.getField(at)));
        }
        return values;
    }

    static Object plain(Object value) {
        if (value instanceof BigDecimal decimal) {
            return decimal.toPlainString();
        } else if (value == null || value instanceof Number) {
            return value;
        } else if (value instanceof LocalDateTime time) {
            return java.sql.Timestamp.valueOf(time).toString().replaceAll("\\.0$", "");
        }
        return StringUtils.arrayAwareToString(value);
    }
}
