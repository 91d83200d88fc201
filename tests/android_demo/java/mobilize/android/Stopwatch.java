package mobilize.android;

import java.io.BufferedReader;
import java.io.File;
import java.io.InputStreamReader;
import java.util.ArrayList;
import java.util.List;
import mobilize.android.internal.base.Json;
import mobilize.support.Phone;
import org.junit.Rule;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;

/** For benchmarks/library.py: answers each line of input in a new chat, and prints when each chunk was heard. */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35)
public class Stopwatch {
    @Rule public final Phone phone = new Phone();

    @Test
    public void serve() throws Exception {
        Source source = Source.file(new File(System.getenv("BUNDLE")));
        Model model = phone.load(source, new LoadOptions().threads(Integer.parseInt(System.getenv("THREADS"))));
        BufferedReader in = new BufferedReader(new InputStreamReader(System.in));
        for (String line = in.readLine(); line != null; line = in.readLine()) {
            Object asked = Json.parse(line);
            List<Double> seconds = new ArrayList<>();
            long start = System.nanoTime();
            Chat chat = model.chat(new ChatOptions().system(Json.text(Json.at(asked, "system"))).temperature(0));
            ReplyOptions limit = new ReplyOptions().maxTokens((int) Json.integer(Json.at(asked, "max_tokens"), 0));
            Phone.await(chat.send(
                    Json.text(Json.at(asked, "question")), limit,
                            chunk -> seconds.add((System.nanoTime() - start) / 1e9)));
            System.out.println("\n" + Json.write(seconds));
        }
    }
}
