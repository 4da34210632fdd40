# Questions in twelve languages, by ISO 639-1 code. A language model wrote them for this project.
# Each subject fills the {} of one wording.
es:
  name: Spanish
  wordings: [
    "Cuéntame algo interesante sobre {}.", "¿Qué debería saber sobre {}?", "Escribe dos frases sobre {}.",
    "Mi hija me preguntó por {}. ¿Qué le puedo decir?", "¿Cuál es tu opinión sobre {}?",
    "Necesito ideas para una charla sobre {}."]
  subjects: [
    los volcanes, la cocina peruana, las abejas, el ajedrez, la energía solar, los trenes nocturnos, la amistad,
    el aceite de oliva, las ballenas, la música clásica, los desiertos, el ahorro, las bibliotecas, el fútbol,
    la luna, los huertos urbanos, el sueño, las vacunas, la fotografía, los castillos, el reciclaje, las tormentas,
    la natación, los dinosaurios, el teletrabajo, las matemáticas, la poesía, los gatos, el chocolate, las montañas,
    la bicicleta, los mercados, el cine mudo, las estrellas, la lluvia, los idiomas]
fr:
  name: French
  wordings: [
    "Dis-moi quelque chose d'intéressant sur {}.", "Que faut-il savoir sur {} ?", "Écris deux phrases sur {}.",
    "Mon fils m'a posé une question sur {}. Que puis-je lui dire ?", "Quel est ton avis sur {} ?",
    "Je cherche des idées pour un exposé sur {}."]
  subjects: [
    les glaciers, le fromage, les fourmis, la randonnée, les éoliennes, le métro, la patience, le pain, les requins,
    le jazz, les forêts, les impôts, les musées, le tennis, le soleil, le jardinage, les rêves, les vitamines,
    la peinture, les cathédrales, le compost, la neige, la danse, les fossiles, le bénévolat, la géométrie, le théâtre,
    les chevaux, le café, les rivières, la voile, les phares, la bande dessinée, les comètes, le vent, la lecture]
de:
  name: German
  wordings: [
    "Erzähl mir etwas Interessantes über {}.", "Was sollte ich über {} wissen?", "Schreibe zwei Sätze über {}.",
    "Meine Tochter will etwas über {} erfahren. Was kann ich ihr sagen?", "Wie denkst du über {}?",
    "Ich brauche Ideen für einen Vortrag über {}."]
  subjects: [
    Erdbeben, Kartoffeln, Schmetterlinge, Brettspiele, Wasserkraft, Straßenbahnen, Höflichkeit, Gewürze, Delfine,
    die Oper, Moore, das Sparen, Buchhandlungen, Handball, den Mars, Zimmerpflanzen, den Mittagsschlaf, Erkältungen,
    die Bildhauerei, Burgen, Mülltrennung, Gewitter, das Klettern, die Steinzeit, Hausaufgaben, Primzahlen, Märchen,
    Hunde, Tee, die Alpen, Elektroautos, Flohmärkte, das Radio, Planeten, den Herbst, Brücken]
it:
  name: Italian
  wordings: [
    "Raccontami qualcosa di interessante su questo tema: {}.", "Vorrei conoscere meglio {}. Da dove comincio?",
    "Descrivi {} in due frasi.", "Come posso spiegare {} a un bambino?", "Perché molte persone amano {}?",
    "Devo presentare {} alla mia classe. Hai qualche idea?"]
  subjects: [
    le isole, la pizza, le farfalle, gli scacchi, i treni, la gentilezza, il gelato, le tartarughe, il violino,
    i boschi, le biblioteche, il ciclismo, la luna, gli orti, la fotografia, i castelli, la primavera, il nuoto,
    la storia antica, la matematica, la poesia, i gatti, il caffè, i laghi, i mercati, il cinema, le stelle, il mare,
    la ceramica, il campeggio]
pt:
  name: Portuguese
  wordings: [
    "Conte-me algo interessante sobre {}.", "O que eu deveria saber sobre {}?", "Escreva duas frases sobre {}.",
    "Meu filho me perguntou sobre {}. O que posso dizer a ele?", "Qual é a sua opinião sobre {}?",
    "Preciso de ideias para uma apresentação sobre {}."]
  subjects: [
    as cachoeiras, o feijão, as formigas, o xadrez, a energia eólica, os ônibus, a saudade, o queijo, os golfinhos,
    o violão, a floresta amazônica, a poupança, os museus, o vôlei, o sol, a jardinagem, os sonhos, a alimentação,
    a pintura, os faróis, a reciclagem, os trovões, a dança, os fósseis, o trabalho em equipe, os cães, as praias,
    a navegação, o inverno, a leitura]
nl:
  name: Dutch
  wordings: [
    "Vertel me iets interessants over {}.", "Wat moet ik weten over {}?", "Schrijf twee zinnen over {}.",
    "Mijn dochter vroeg me naar {}. Wat kan ik haar vertellen?", "Wat vind jij van {}?",
    "Ik zoek ideeën voor een spreekbeurt over {}."]
  subjects: [
    dijken, pannenkoeken, bijen, schaatsen, windmolens, treinen, vriendschap, kaas, zeehonden, orgelmuziek, duinen,
    sparen, bibliotheken, hockey, de maan, tulpen, slapen, schilderkunst, kastelen, onweer, zwemmen, wiskunde, konijnen,
    fietsen]
ru:
  name: Russian
  wordings: [
    "Расскажи что-нибудь интересное про {}.", "Что мне стоит знать про {}?", "Напиши два предложения про {}.",
    "Сын спросил меня про {}. Что ему ответить?", "Что ты думаешь про {}?", "Мне нужны идеи для доклада про {}."]
  subjects: [
    вулканы, блины, пчёл, шахматы, солнечную энергию, поезда, дружбу, мёд, китов, балет, тайгу, библиотеки, хоккей,
    луну, огород, здоровый сон, живопись, старые крепости, грозу, плавание, динозавров, математику, сказки, кошек,
    чай, горы, велосипеды, космос, зиму, мосты]
zh:
  name: Chinese
  wordings: [
    "请告诉我一件关于{}的趣事。", "关于{}，我应该了解些什么？", "请用两句话介绍{}。", "孩子问我什么是{}，我该怎么回答？",
    "你对{}有什么看法？", "我要做一个关于{}的报告，请给我一些建议。"]
  subjects: [
    火山, 饺子, 蜜蜂, 围棋, 太阳能, 高铁, 友谊, 绿茶, 熊猫, 古典音乐, 沙漠, 储蓄, 图书馆, 乒乓球, 月亮, 园艺, 睡眠, 书法, 长城,
    垃圾分类, 台风, 游泳, 恐龙, 远程办公, 数学, 唐诗, 金鱼, 豆腐, 黄河, 自行车, 夜市, 电影, 星座, 春节, 竹子, 风筝]
ja:
  name: Japanese
  wordings: [
    "{}について面白いことを教えてください。", "{}について何を知っておくべきですか？", "{}を二つの文で説明してください。",
    "子どもに{}のことを聞かれました。どう答えればいいですか？", "{}についてどう思いますか？",
    "{}について発表します。アイデアをください。"]
  subjects: [
    温泉, おにぎり, ホタル, 将棋, 風力発電, 新幹線, 思いやり, 味噌, イルカ, ピアノ, 森林, 貯金, 美術館, 野球, 太陽, 盆栽, 昼寝,
    折り紙, お城, リサイクル, 梅雨, マラソン, 化石, 俳句, 猫, 富士山, 花火, 漫画, 桜, 地図]
ko:
  name: Korean
  wordings: [
    "{}에 대해 재미있는 사실을 알려 주세요.", "{}에 대해 무엇을 알아야 하나요?", "{}에 대해 두 문장으로 써 주세요.",
    "아이가 {}에 대해 물어봤어요. 뭐라고 대답할까요?", "{}에 대해 어떻게 생각하세요?",
    "{}에 관한 발표를 준비 중이에요. 아이디어를 주세요."]
  subjects: [
    화산, 김치, 나비, 바둑, 지하철, 우정, 고래, 전통 음악, 저축, 도서관, 태권도, 달, 수면, 도자기, 궁궐, 재활용, 장마, 등산, 공룡,
    수학, 강아지, 커피, 바다, 가을]
ar:
  name: Arabic
  wordings: [
    "أخبرني بشيء ممتع عن {}.", "ماذا يجب أن أعرف عن {}؟", "اكتب جملتين عن {}.", "سألني ابني عن {}. ماذا أقول له؟",
    "ما رأيك في {}؟", "أحتاج إلى أفكار لعرض عن {}."]
  subjects: [
    البراكين, التمر, النحل, الشطرنج, الطاقة الشمسية, القطارات, الصداقة, القهوة, الجمال, الموسيقى, الصحراء, الادخار,
    المكتبات, كرة القدم, القمر, الزراعة, النوم, الخط العربي, الأهرامات, المطر, السباحة, الرياضيات, الشعر, البحر]
hi:
  name: Hindi
  wordings: [
    "मुझे {} के बारे में कोई रोचक बात बताइए।", "मुझे {} के बारे में क्या जानना चाहिए?", "{} पर दो वाक्य लिखिए।",
    "मेरी बेटी ने {} के बारे में पूछा है। मैं उसे क्या बताऊँ?", "{} के बारे में आपकी क्या राय है?",
    "मुझे {} पर भाषण देना है। कुछ सुझाव दीजिए।"]
  subjects: [
    हिमालय, आम, मधुमक्खी, शतरंज, सौर ऊर्जा, रेलगाड़ी, दोस्ती, चाय, हाथी, संगीत, रेगिस्तान, बचत, पुस्तकालय, क्रिकेट, चाँद, खेती,
    नींद, चित्रकला, मानसून, योग, गणित, कविता, नदी, दिवाली]
