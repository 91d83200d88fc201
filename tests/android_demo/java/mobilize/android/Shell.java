package mobilize.android;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.File;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import mobilize.android.internal.base.Json;
import mobilize.android.internal.bundle.Bundle;
import mobilize.android.internal.bundle.CallFormat;
import mobilize.android.internal.bundle.Weights;
import mobilize.android.internal.calls.Finder;
import mobilize.android.internal.constraints.Constraint;

/** Answers each line of JSON with one, so that Python can compare the library's parsers with its own. */
public final class Shell {
    public static void main(String[] arguments) throws Exception {
        PrintStream out = new PrintStream(System.out, true, UTF_8);
        BufferedReader in = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        for (String line = in.readLine(); line != null; line = in.readLine()) {
            try {
                out.println(Json.write(Json.object("value", answer(Json.map(Json.parse(line))))));
            } catch (IllegalArgumentException | MobilizeException e) {
                out.println(Json.write(Json.object("refused", e.getMessage())));
            }
        }
    }

    private static Object answer(Map<String, Object> asked) throws Exception {
        String text = Json.text(asked.get("text"));
        return switch ((String) asked.get("verb")) {
            case "json" -> Json.write(Json.parse(text));
            case "message" -> Json.parse(Message.fromJson(text).toJson());
            case "calls" -> calls(asked);
            case "holes" -> new Weights(Bundle.read(new File(text)))
                    .cached.entrySet().stream().map(hole -> List.of(hole.getKey(), hole.getValue())).toList();
            case "fits" -> constraint(asked).fault(text) == null;
            case "grammars" -> {
                Constraint constraint = constraint(asked);
                yield IntStream.range(0, constraint.forms)
                        .mapToObj(form -> constraint.grammar(form, Json.isTrue(asked.get("byte_level")), text))
                        .toList();
            }
            default -> throw new AssertionError(asked);
        };
    }

    private static Constraint constraint(Map<String, Object> asked) {
        return asked.get("regex") instanceof String pattern
                ? Constraint.ofRegex(pattern)
                : Constraint.ofSchema(Json.write(asked.get("schema")));
    }

    private static Object calls(Map<String, Object> asked) throws Exception {
        CallFormat format = asked.get("bundle") instanceof String path
                ? Bundle.read(new File(path)).calls
                : new CallFormat(Json.map(asked.get("format")));
        List<Object> found = new ArrayList<>();
        Finder finder = new Finder(
                format, Json.list(asked.get("tools")), "<think>\n", "</think>", chunk -> found.add(listed(chunk)));
        for (Object chunk : Json.list(asked.get("chunks"))) {
            String kind = (String) Json.list(chunk).get(0);
            finder.accept(new Chunk(Chunk.Kind.valueOf(kind.toUpperCase()), (String) Json.list(chunk).get(1)));
        }
        finder.finish();
        return found;
    }

    static Object listed(Chunk chunk) {
        return List.of(chunk.kind.name().toLowerCase(), chunk.text, Json.parse(chunk.argumentsJson));
    }
}
