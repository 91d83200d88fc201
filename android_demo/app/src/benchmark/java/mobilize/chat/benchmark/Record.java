package mobilize.chat.benchmark;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.io.OutputStream;
import java.util.List;
import mobilize.chat.Json;

/**
 * The benchmark's output: a line of JSON for each event, the worker's and the app's own. Each is written at once, so a
 * run that is cut short keeps what it measured. docs/formats.md lists the kinds.
 */
final class Record {
    private final OutputStream out;

    Record(OutputStream out) {
        this.out = out;
    }

    /** @param fields keys and values in turn */
    void write(String kind, Object... fields) throws IOException {
        Object[] all = new Object[fields.length + 2];
        all[0] = "kind";
        all[1] = kind;
        System.arraycopy(fields, 0, all, 2, fields.length);
        out.write((Json.object(all) + "\n").getBytes(UTF_8));
    }

    void copy(List<String> lines) throws IOException {
        if (!lines.isEmpty()) {
            out.write((String.join("\n", lines) + "\n").getBytes(UTF_8));
        }
    }
}
