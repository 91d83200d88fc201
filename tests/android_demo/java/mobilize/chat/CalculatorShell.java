package mobilize.chat;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.io.PrintStream;
import org.json.JSONObject;

/** Prints the calculator's declaration, then answers each line of arguments with a line of JSON. */
public final class CalculatorShell {
    public static void main(String[] arguments) throws Exception {
        PrintStream out = new PrintStream(System.out, true, UTF_8);
        BufferedReader in = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        out.println(Calculator.DECLARATION.replace("\n", ""));
        for (String line = in.readLine(); line != null; line = in.readLine()) {
            try {
                out.println(Json.object("value", new Calculator().call(new JSONObject(line))));
            } catch (IllegalArgumentException e) {
                out.println(Json.object("error", e.getClass().getSimpleName() + ": " + e.getMessage()));
            }
        }
    }
}
